"""Where each rank goes, and what it finds in its environment."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbdist.protocol.control import HostReady
from nbdist.protocol.options import MAX_RANKS, MAX_RANKS_PER_HOST, Options
from nbdist.ranksets import BadOption

CPU_RANKS = 2


@dataclass(frozen=True)
class Offer:
    """An agent that can run ranks. `count` is how many, where the launcher has decided."""

    agent: str
    host: HostReady
    count: int | None = None
    node: str | None = None  # Makes it a host of its own, even beside others at its address.

    @property
    def group(self) -> str:
        """Names the ranks that share a GROUP_RANK."""
        return self.node or self.host.address


@dataclass(frozen=True)
class Place:
    rank: int
    agent: str
    host: str
    local_rank: int
    device: str
    threads: int | None
    env: dict[str, str]


def counts(given: Sequence[int | None], total: int | None) -> list[int | None]:
    """Shares what is left of `total` evenly among those that have no count."""
    free = [index for index, count in enumerate(given) if count is None]
    shared = list(given)
    if total is not None and free:
        each, extra = divmod(total - sum(count or 0 for count in given), len(free))
        for turn, index in enumerate(free):
            shared[index] = each + (turn < extra)
    return shared


def place(offers: Sequence[Offer], options: Options) -> list[Place]:
    """Ranks are numbered in the order of the offers. Agents at one address share a host."""
    offers = _on_one_network(offers)
    _check_addresses(offers)
    on_gpus = _uses_gpus(offers, options)
    gpus = {offer.agent: _gpus(offer.host, options) if on_gpus else () for offer in offers}
    slots = [
        offer
        for offer in offers
        for _ in range(
            offer.count or options.n or len(gpus[offer.agent]) or _on_cpu(offer, options)
        )
    ]
    sizes = Counter(offer.group for offer in slots)
    _check_sizes(slots, sizes)
    sharing = Counter((offer.host.address, offer.host.first_core) for offer in slots)
    host_numbers = {group: number for number, group in enumerate(sizes)}
    one_host = len({offer.host.address for offer in slots}) == 1
    master, taken = slots[0].host, Counter[str]()
    places = []
    for rank, offer in enumerate(slots):
        host, own = offer.host, gpus[offer.agent]
        local_rank = taken[offer.group]
        taken[offer.group] += 1
        env = {
            "RANK": rank,
            "WORLD_SIZE": len(slots),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": sizes[offer.group],
            "GROUP_RANK": host_numbers[offer.group],
            "GROUP_WORLD_SIZE": len(sizes),
            "MASTER_ADDR": "127.0.0.1" if one_host else master.address,
            "MASTER_PORT": master.free_port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            **_interfaces(host, one_host),
        }
        threads: int | None = max(1, host.cores // sharing[host.address, host.first_core])
        if options.script is None:
            env["ACCELERATE_USE_CPU"] = "false" if on_gpus else "true"
            env["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        else:  # As under torchrun, since the count of threads changes the bits.
            env |= options.script.variables(rank, len(slots))
            threads = 1 if sizes[offer.group] > 1 else None
        places.append(
            Place(
                rank,
                offer.agent,
                host.hostname,
                local_rank,
                f"cuda:{own[local_rank % len(own)]}" if on_gpus else "cpu",
                None if "OMP_NUM_THREADS" in host.own_variables else threads,
                {name: str(value) for name, value in env.items()} | dict(options.env),
            )
        )
    return places


def doubtful_paths(offers: Sequence[Offer]) -> list[tuple[Offer, HostReady]]:
    """Pair each agent with the next host behind a tunnel, which it may be unable to reach."""
    offers, pairs = _on_one_network(offers), []
    for index, offer in enumerate(offers):
        others = (each.host for each in (*offers[index:], *offers[:index]) if each.host.tunnelled)
        if far := next((host for host in others if host.address != offer.host.address), None):
            pairs.append((offer, far))
    return pairs


def _on_cpu(offer: Offer, options: Options) -> int:
    """Give a host's ranks if nothing says how many. torchrun's `auto` means one for each core."""
    is_auto = options.script is not None and options.script.fills_cores
    return offer.host.cores if is_auto else CPU_RANKS


def _on_one_network(offers: Sequence[Offer]) -> Sequence[Offer]:
    """Choose addresses by which the hosts are likeliest to reach each other.

    Those are the ones that reach the same address of the notebook's, or else share a network.
    """
    for target in offers[0].host.routes:
        if all(target in offer.host.routes for offer in offers):
            routes = [offer.host.routes[target] for offer in offers]
            return [
                replace(offer, host=replace(offer.host, address=address, interface=interface))
                for offer, (address, interface) in zip(offers, routes, strict=True)
            ]
    return offers


def _check_addresses(offers: Sequence[Offer]) -> None:
    """Refuse hosts behind tunnels that have one private address, as rented containers do."""
    holders: dict[str, HostReady] = {}
    for host in (offer.host for offer in offers):
        first = holders.setdefault(host.address, host)
        if first.hostname != host.hostname and (first.tunnelled or host.tunnelled):
            raise BadOption(
                f"{first.hostname} and {host.hostname} both have the address {host.address}, so "
                "their ranks could not reach each other. Name an interface that joins them with "
                "--env GLOO_SOCKET_IFNAME=NAME, or use one host."
            )


def _interfaces(host: HostReady, one_host: bool) -> dict[str, str]:
    """Give the interface variables that the user has not set. To NCCL a bare name is a prefix."""
    name = host.loopback if one_host else host.interface
    wanted = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {key: value for key, value in wanted.items() if name and key not in host.own_variables}


def _check_sizes(slots: Sequence[Offer], sizes: Counter[str]) -> None:
    group, size = sizes.most_common(1)[0]
    if size > MAX_RANKS_PER_HOST:
        name = next(offer.host.hostname for offer in slots if offer.group == group)
        raise BadOption(f"{name} would get {size} ranks. The most is {MAX_RANKS_PER_HOST} a host.")
    if len(slots) > MAX_RANKS:
        raise BadOption(f"These hosts would get {len(slots)} ranks. The most is {MAX_RANKS}.")


def _uses_gpus(offers: Sequence[Offer], options: Options) -> bool:
    lacking = next((offer.host for offer in offers if not offer.host.gpus), None)
    if options.demands_gpus and lacking:
        raise BadOption(
            f"{options.demands_gpus} needs a GPU, but torch {lacking.versions['torch']} sees none "
            f"on {lacking.hostname}. Leave it out, or use --device cpu."
        )
    if lacking and options.device == "auto" and any(offer.host.gpus for offer in offers):
        raise BadOption(
            f"torch sees no GPU on {lacking.hostname}, but does on other hosts. "
            "Leave that host out, or use --device cpu."
        )
    return lacking is None and options.device != "cpu"


def _gpus(host: HostReady, options: Options) -> Sequence[int]:
    for index in options.gpus or ():
        if index >= len(host.gpus):
            raise BadOption(
                f"--gpus: {host.hostname} has no GPU {index}. Use 0 to {len(host.gpus) - 1}."
            )
    return options.gpus or range(len(host.gpus))
