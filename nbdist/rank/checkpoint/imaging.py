"""Adds a rank's image to its snapshot, and reads one back."""

import importlib.util
import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist import gc_pause
from nbdist.protocol.reports import GroupSpec
from nbdist.rank.checkpoint import saving
from nbdist.rank.checkpoint.index import Index, Refused, Source
from nbdist.rank.resume import images, settings, streams, ways
from nbdist.rank.resume.images import Draft
from nbdist.rank.resume.places import Place
from nbdist.rank.state.tensors import local

_MAX_REMEMBERED = 4


class Originals:
    """Remembers, without keeping them alive, what this process made its latest images of."""

    def __init__(self) -> None:
        self.finalizers: list[Any] = []  # Those of the objects in its latest.
        self._by_serial: dict[tuple[int, float], dict[str, weakref.ref[Any]]] = {}

    def note(self, index: Index, storages: Mapping[str, Any]) -> None:
        own = {key: weakref.ref(each) for key, each in storages.items()}
        self._by_serial = dict([*self._by_serial.items()][1 - _MAX_REMEMBERED :])
        self._by_serial[index.serial, index.time] = own

    def of(self, index: Index) -> dict[Any, Any]:
        own = self._by_serial.get((index.serial, index.time), {})
        return {key: each for key, reference in own.items() if (each := reference()) is not None}


def attach(
    index: Index,
    tensors: dict[str, Tensor],
    drafts: Mapping[str, Draft],
    process: dict[str, Any],
    originals: Originals,
) -> None:
    """Put images in an index. A blob that is all of a named tensor is kept once, as that."""
    keys, headers = {}, {"process": process}
    own: dict[Any, Any] = {}
    for key, tensor in tensors.items():
        if (data := local(tensor)).is_contiguous():
            keys[data.data_ptr(), data.nbytes] = key
    for name, draft in drafts.items():
        blobs = []
        for blob in draft.blobs:
            if (place := (blob.data_ptr(), blob.nbytes)) not in keys:
                keys[place] = saving.add(index, tensors, (f"nbdist.job.{len(keys)}",), blob)
            blobs.append(keys[place])
            if (storage := blob.untyped_storage()).resizable():  # Else NumPy has it too.
                own[keys[place]] = storage
        specs = {g.spec for g in draft.noted if isinstance(getattr(g, "spec", None), GroupSpec)}
        groups = [vars(spec) | {"ranks": tuple(spec.ranks)} for spec in specs]
        headers[name] = draft.header | {"blobs": blobs, "groups": groups}
    index.image = pickle.dumps(headers, protocol=5)
    originals.note(index, own)
    originals.finalizers = [each for each in drafts["job"].noted if type(each) is weakref.finalize]


class Image:
    """One rank's stored image. Reading it changes only the variables, until it is `finish`ed."""

    def __init__(
        self, source: Source, rank: int, namespace: dict[str, Any], device: torch.device
    ) -> None:
        self.index = source.index(rank)
        self._headers = pickle.loads(self.index.image)
        self._source, self._rank, self._namespace, self._device = source, rank, namespace, device
        self._header = self._headers["job"]
        self._reader: streams.Reader | None = None
        self.needed: list[str] = self._header["needed"]
        self.others: list[str] = self._header["others"]
        # The names that its cell binds, each with whether it had a value by then.
        self.bound: dict[str, bool] = self._header["bound"]
        self.groups = [GroupSpec(**each) for each in self._header["groups"]]
        self.needs_set_up = any(way[0][1][0] != "<" for way in self._header["outside"])

    def obstacle(self) -> str:
        """Say why this process could not read it, if it could not."""
        then = self._header["versions"]
        now = images.versions(then.keys() - {"Python"})
        for name in (name for name in then if then[name] != now.get(name)):
            here = now.get(name, "none")
            return f"It was taken with {name} {then[name]}, and this is {here}. Install that one."
        return ""

    def bind_inputs(self) -> None:
        """Bind any variables that the set-up cells had from other cells, and this rank lacks."""
        header = self._headers.get("inputs")
        if header is not None and not self._namespace.keys() >= set(header["needed"]):
            self._enter_process()
            own = dict(self._namespace)
            reader = self._read(header, {}, {})
            reader.finish()
            reader.close()
            self._namespace.update(own)

    def read(self, remade: Mapping[str, Any], storages: Mapping[Any, Any], rewinds: bool) -> None:
        """Make its objects, and bind its variables. Its data goes into any of `storages` that fit.

        `remade` is what the set-up has made.
        """
        self._enter_process()
        modules = {f"<{name}>": module for name, module in sys.modules.items()}
        reused = dict(storages)
        for number, way in self._header["in place"].items():
            with suppress(LookupError, AttributeError):
                reused[self._header["blobs"][number]] = ways.follow(remade, way).untyped_storage()
        try:
            self._reader = self._read(self._header, {**modules, **remade}, reused, rewinds)
        except Exception as error:
            raise Refused(
                f"The job's state could not be rebuilt ({type(error).__name__}: {error}). Does "
                "this rank have the same files and packages? Nothing was restored."
            ) from None

    def finish(self, finalizers: Collection[Any]) -> tuple[Place | None, dict[str, Any]]:
        """Put what was read into effect. Give the cell's place, and the named variables."""
        reader, self._reader = self._reader, None
        assert reader is not None
        for finalizer in finalizers:
            finalizer.detach()  # Or the old object would take the new one's files with it.
        settings.restore(settings.OF_THE_PROCESS, reader.results["settings"])
        reader.finish()
        found = reader.results["place"], reader.results["named"]
        reader.close()
        return found

    def _enter_process(self) -> None:
        process = self._headers["process"]
        os.environb.update(process["environ"])
        for at, entry in enumerate(process["path"]):  # In its place, since one may hide another.
            if entry not in sys.path:
                sys.path.insert(at, entry)
        with suppress(OSError):
            os.chdir(process["directory"])
        with warnings.catch_warnings(action="ignore"), gc_pause.paused():
            for name in process["imports"]:
                with suppress(Exception):  # Reading says so, if it needs that one.
                    sys.modules.get(name) or _import(name, process["files"].get(name))

    def _read(
        self,
        header: Mapping[str, Any],
        remade: Mapping[str, Any],
        reused: Mapping[Any, Any],
        rewinds: bool = False,
    ) -> streams.Reader:
        reader = streams.Reader(header["stream"], self._namespace, self._device)

        def blob(number: int, on_gpu: bool) -> Tensor:
            key = header["blobs"][number]
            data = torch.empty(0, dtype=torch.uint8, device=self._device if on_gpu else "cpu")
            nbytes = self.index.pieces[key].nbytes
            if key in reused and reused[key].nbytes() == nbytes:
                reader.at_finish(streams.DATA, partial(self._fill, data.set_(reused[key]), key))
            else:
                self._fill(data.resize_(nbytes), key)
            return data

        reader.blob, reader.outside, reader.rewinds = blob, partial(ways.follow, remade), rewinds
        with gc_pause.paused(), torch.no_grad():
            reader.read(header["count"])
        return reader

    def _fill(self, data: Tensor, key: str) -> None:
        data.copy_(self._source.piece(self._rank, key).reshape(-1).view(torch.uint8))


def _import(name: str, file: str | None) -> object:
    """Import a module, from its file if `sys.path` no longer leads to that."""
    if file is None or importlib.util.find_spec(name) is not None or not os.path.exists(file):
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return spec.loader.exec_module(module)
