"""The ranks: their hosts, and a timed collective."""

import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

from nbdist import ranksets
from nbdist.client import push_pull
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.doctor import findings
from nbdist.doctor.findings import Finding
from nbdist.errors import DistributedError
from nbdist.protocol.options import Options
from nbdist.ranksets import BadOption

Section = tuple[str, list[Finding]]

_ELEMENTS = (1, 2**20)
_ROUNDS = 5
_HANG = (
    "On GPUs, try --env NCCL_P2P_DISABLE=1, and --env NCCL_DEBUG=INFO for more. Across hosts, "
    "open the firewall between them, or name GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)


class _Deadline(Observer):
    def __init__(self, seconds: float) -> None:
        self._seconds, self._at, self._stage = seconds, time.monotonic() + seconds, ""

    def notice(self, text: str) -> None:
        self._stage = text or self._stage

    def tick(self) -> None:
        if time.monotonic() > self._at:
            raise TimeoutError(f"not ready in {self._seconds:g} s. {self._stage}")


def with_new_ranks(seconds: float) -> Section:
    title = "Ranks started for this check"
    try:
        session = Session(Options(), _Deadline(seconds))
    except (DistributedError, BadOption, TimeoutError) as error:
        remedy = _HANG if isinstance(error, TimeoutError) else "Deal with the error above."
        return title, [Finding("Start", str(error), remedy, fatal=True)]
    try:
        return title, [Finding("Ranks", session.summary()), _collective(session, seconds)]
    finally:
        session.stop()


def with_running_ranks(session: Session, seconds: float) -> Iterator[Section]:
    found = [Finding("Ranks", session.summary()), *_unwell(session)]
    if len(found) == 1:
        if session.options.launcher != "local":
            yield from _hosts(session, seconds)
        found.append(_collective(session, seconds))
    yield "The running ranks", found


def _unwell(session: Session) -> Iterator[Finding]:
    status = session.cluster_status()
    if failure := status.failure:
        yield Finding("State", failure, "Run `%dist restart`.", fatal=True)
        return
    by_state: dict[str, list[int]] = {}
    for rank in status.ranks:
        by_state.setdefault(rank.state, []).append(rank.rank)
    for state, ranks in by_state.items():
        if state != "idle":
            some = f" --ranks {ranksets.label(ranks)}" if status.can_replace else ""
            remedy = f"Look with `%dist stacks`, or run `%dist restart{some}`."
            yield Finding("State", f"{ranksets.named(ranks, 'is', 'are')} {state}", remedy, True)


def _hosts(session: Session, seconds: float) -> Iterator[Section]:
    by_host = session.cluster_status().hosts
    try:
        checkups = _call(session, [ranks[0] for ranks in by_host], seconds, _checkup)
    except (DistributedError, TimeoutError) as error:
        yield "The ranks' hosts", [Finding("Checks", str(error), "Run `nbdist doctor` there.")]
        return
    for ranks, host in zip(by_host, checkups, strict=True):
        yield f"{host.hostname} ({ranksets.named(ranks)})", list(findings.of_host(host))


def _collective(session: Session, seconds: float) -> Finding:
    if session.options.backend == "none":
        return Finding("all_reduce", "not run, since the group is yours with --backend none")
    devices = [status.device for status in session.status()]
    try:
        results = _call(session, range(session.size), seconds, _time_all_reduce, devices)
    except (DistributedError, TimeoutError) as error:
        return Finding("all_reduce", str(error), _HANG, fatal=True)
    if wrong := [rank for rank, (right, _) in enumerate(results) if not right]:
        remedy = "Try --env NCCL_P2P_DISABLE=1 on GPUs, or else --backend gloo."
        return Finding("all_reduce", f"gave wrong sums on {ranksets.named(wrong)}", remedy, True)
    slowest = map(max, zip(*(times for _, times in results), strict=True))
    timed = [
        f"{wording.size(4 * elements)} in {took * 1000:.3f} ms"
        for elements, took in zip(_ELEMENTS, slowest, strict=True)
    ]
    return Finding("all_reduce", ", ".join(timed))


def _call(
    session: Session, ranks: Sequence[int], seconds: float, function: Callable, *args: Any
) -> list[Any]:
    # `%dist debug` still means the user's last cell.
    request: tuple = function, args, {}
    return push_pull.call(session, request, ranks, Observer(), timeout=seconds, debuggable=False)


# These two run on the ranks.


def _checkup() -> Any:
    return import_module("nbdist.agent.checkup").take()


def _time_all_reduce(devices: Sequence[str]) -> tuple[bool, list[float]]:
    torch = import_module("torch")
    rank, size = torch.distributed.get_rank(), len(devices)
    right, best = True, []
    for elements in _ELEMENTS:
        times = []
        for _ in range(_ROUNDS):
            tensor = torch.full((elements,), rank + 1.0, dtype=torch.float32, device=devices[rank])
            began = time.perf_counter()
            torch.distributed.all_reduce(tensor)
            tensor[0].item()  # Waits for a GPU.
            times.append(time.perf_counter() - began)
            right &= bool((tensor == size * (size + 1) / 2).all())
        best.append(min(times))
    return right, best
