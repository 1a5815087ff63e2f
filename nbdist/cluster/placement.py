"""Where each rank goes, and what it finds in its environment."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.cluster.options import Options
from nbdist.cluster.ranksets import BadOption
from nbdist.messages.control import HostReady

CPU_RANKS = 2


@dataclass(frozen=True)
class Offer:
    """An agent that can run ranks. `count` is how many, where the launcher has decided."""

    agent: str
    host: HostReady
    count: int | None = None


@dataclass(frozen=True)
class Place:
    rank: int
    agent: str
    host: str
    local_rank: int
    device: str
    threads: int | None
    env: dict[str, str]


def place(offers: Sequence[Offer], options: Options, threads_chosen: bool) -> list[Place]:
    """Ranks are numbered in the order of the offers. Agents at one address share a host."""
    on_gpus = _uses_gpus(offers, options)
    gpus = {offer.agent: _gpus(offer.host, options) if on_gpus else () for offer in offers}
    seats = [
        offer
        for offer in offers
        for _ in range(offer.count or options.n or len(gpus[offer.agent]) or CPU_RANKS)
    ]
    sizes = Counter(offer.host.address for offer in seats)
    master, taken = seats[0].host, Counter[str]()
    places = []
    for rank, offer in enumerate(seats):
        host, own = offer.host, gpus[offer.agent]
        local_rank, local_size = taken[host.address], sizes[host.address]
        taken[host.address] += 1
        env = {
            "RANK": rank,
            "WORLD_SIZE": len(seats),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": list(sizes).index(host.address),
            "GROUP_WORLD_SIZE": len(sizes),
            "MASTER_ADDR": master.address,
            "MASTER_PORT": master.free_port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "ACCELERATE_USE_CPU": "false" if on_gpus else "true",
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
        if host.interface:
            env |= {"GLOO_SOCKET_IFNAME": host.interface, "NCCL_SOCKET_IFNAME": host.interface}
        places.append(
            Place(
                rank,
                offer.agent,
                host.hostname,
                local_rank,
                f"cuda:{own[local_rank % len(own)]}" if on_gpus else "cpu",
                None if threads_chosen else max(1, host.cores // local_size),
                {name: str(value) for name, value in env.items()} | dict(options.env),
            )
        )
    return places


def _uses_gpus(offers: Sequence[Offer], options: Options) -> bool:
    lacking = next((offer.host for offer in offers if not offer.host.gpus), None)
    demands = {
        "--device cuda": options.device == "cuda",
        "--gpus": options.gpus is not None,
        "--backend nccl": options.backend == "nccl",
    }
    demand = next((flag for flag, made in demands.items() if made), None)
    if demand and lacking:
        raise BadOption(
            f"{demand} needs a GPU, but torch {lacking.versions['torch']} sees none on "
            f"{lacking.hostname}. Leave it out, or use --device cpu."
        )
    return lacking is None and options.device != "cpu"


def _gpus(host: HostReady, options: Options) -> Sequence[int]:
    for index in options.gpus or ():
        if index >= len(host.gpus):
            raise BadOption(
                f"--gpus: {host.hostname} has no GPU {index}. Use 0 to {len(host.gpus) - 1}."
            )
    return options.gpus or range(len(host.gpus))
