"""Which transport serves a group."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed import PrefixStore, Store

from nbdist.group.transports import native, nccl
from nbdist.group.transports.base import Transport, TransportContext, Unavailable
from nbdist.group.transports.gloo import GlooTransport


class Location(NamedTuple):
    host: str
    gpu: str | None
    extension_missing: str | None


def exchange_locations(store: Store, rank: int, size: int, device: torch.device) -> list[Location]:
    on_gpu = device.type == "cuda"
    gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
    store.set(str(rank), json.dumps(Location(_host(), gpu, native.missing())))
    keys = [str(peer) for peer in range(size)]
    return [Location(*json.loads(value)) for value in store.multi_get(keys)]


def choose(locations: Sequence[Location], backend: str, asked: str) -> tuple[str, str | None]:
    """The transports for CPU and CUDA tensors. `asked` is the name that torch knows it by."""
    one_host = len({location.host for location in locations}) == 1
    extension = one_host and backend != "gloo" and not any(p.extension_missing for p in locations)
    host = "native" if extension else "gloo"
    if locations[0].gpu is None:
        return host, None
    if "gloo" in (backend, asked):
        return host, "gloo"
    shared = len({(location.host, location.gpu) for location in locations}) < len(locations)
    if backend == "nccl" or not (shared or (backend == "native" and extension)):
        return host, "nccl"
    return host, host


def open_transports(
    context: TransportContext, locations: Sequence[Location], backend: str, asked: str
) -> Iterator[Transport]:
    """The transport for CPU tensors, then on a GPU rank the one for CUDA tensors."""
    one_host = len({location.host for location in locations}) == 1
    for_cpu, for_cuda = choose(locations, backend, asked)

    def own(prefix: str) -> TransportContext:
        return replace(context, store=PrefixStore(prefix, context.store))

    def open_one(name: str, kind: str) -> Transport:
        if name == "nccl":
            return nccl.NcclTransport(own(kind))
        reason = next(filter(None, (location.extension_missing for location in locations)), None)
        if name == "native":
            try:
                return (native.open_host if kind == "cpu" else native.open_shared_gpu)(own(kind))
            except Unavailable as error:
                reason = str(error)
        gloo = GlooTransport(own(f"{kind}-gloo"), one_host)
        if reason and one_host and backend != "gloo":
            gloo.note = f"gloo stands in for the extension: {reason}"
        return gloo

    first = open_one(for_cpu, "cpu")
    yield first
    if for_cuda is not None:
        yield first if first.name == for_cuda == "gloo" else open_one(for_cuda, "cuda")


def _host() -> str:
    """Containers on one machine are separate hosts: they cannot reach each other's memory."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return " ".join(parts)
