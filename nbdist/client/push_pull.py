"""Moves values between a client and the ranks, for push, pull and call."""

import keyword
import pickle
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from nbdist import ranksets
from nbdist.client import autoreload, inspection
from nbdist.client.observer import Observer
from nbdist.client.session import Result, Session
from nbdist.diagnostics import wording
from nbdist.errors import RankError, plain
from nbdist.protocol import tasks
from nbdist.ranksets import BadOption

if TYPE_CHECKING:
    from nbdist.serialization.payload import Packed, Progress

_LARGE_BYTES = 64 * 2**20
_KEPT_BYTES = 2**20  # A rank may hold on to this much until its next task.
_BAR_WIDTH = 24
_TIDY_SECONDS = 5.0
_HINT_SECONDS = 0.5
_GIVEN_MODULES = ("torch", "dist", "nbdist")


def push(
    session: Session, variables: Mapping[str, Any], ranks: Sequence[int], observer: Observer
) -> None:
    from nbdist.serialization import payload

    if not isinstance(variables, Mapping):
        raise TypeError(
            f'push takes a dict such as {{"name": value}}, not {type(variables).__name__}.'
        )
    check_names(list(variables))
    progress = _bar(f"Sending {', '.join(variables)}", session, observer, draws=False)
    nearby = _nearby(session, ranks)
    with (
        _in_one_line(),
        session.transaction(),
        payload.pack(dict(variables), nearby=nearby, progress=progress, name="") as packed,
    ):
        _send(session, packed, tasks.Push, ranks, observer, progress)
        session.perform(dict.fromkeys(ranks, tasks.Commit(keep=True)), observer)
    observer.notice("")


def pull(
    session: Session,
    names: Sequence[str],
    rank: int | None,
    observer: Observer,
    namespace: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Fetch values by name. A name may be `NAME=EXPR`, for an expression's value."""
    bound = [name.partition("=") if isinstance(name, str) else (name, "", "") for name in names]
    check_names([name for name, _, _ in bound], pulling=True)
    variables = [name for name, equals, _ in bound if not equals]
    asked = ranksets.parse(None if rank is None else [rank], session.size, "--rank")
    values = {}
    with _in_one_line(), session.transaction():
        found_sharded = iter(
            _sharded(session, variables, asked, observer, namespace) if variables else ()
        )
        for name, equals, expression in bound:
            if equals:
                sharded = _evaluate(session, expression, asked, observer, namespace or ())
            elif sharded := next(found_sharded):
                _sharded(session, [name], range(session.size), observer, namespace)
            senders = asked[:1] if sharded else asked
            takers = range(session.size) if sharded else senders
            work: dict[int, Any] = {
                r: tasks.Pull(expression or name, r in senders, bool(equals)) for r in takers
            }
            if equals:  # The others have a value to let go of.
                work |= {r: tasks.Commit(keep=False) for r in range(session.size) if r not in work}
            result = session.perform(work, observer)
            found = _collect(session, result, senders, f"Fetching {name}", observer, namespace)
            values[name] = found if rank is None and not sharded else found[0]
    return values


def call(
    session: Session,
    request: tuple,
    ranks: Sequence[int],
    observer: Observer,
    **rest: Any,
) -> list[Any]:
    from nbdist.serialization import payload

    with _in_one_line(), session.transaction():
        with payload.pack(request, nearby=_nearby(session, ranks), name="the call") as packed:
            result = _send(session, packed, tasks.CallFunction, ranks, observer, **rest)
        return _collect(session, result, ranks, "Fetching the results", observer, None)


@contextmanager
def _in_one_line() -> Iterator[None]:
    """Have IPython show only the message if a value cannot travel. It names the part at fault."""
    try:
        yield
    except pickle.PickleError as error:
        plain(error)
        raise


def _evaluate(
    session: Session,
    expression: str,
    asked: Sequence[int],
    observer: Observer,
    namespace: Container[str],
) -> bool:
    """Evaluate on every rank, since it may make collectives, and say whether it is sharded."""
    everyone = range(session.size)
    answers = session.perform(dict.fromkeys(everyone, tasks.Evaluate(expression)), observer).values
    sharded = any(answers[rank] is True for rank in asked)
    needed = everyone if sharded else asked
    if errors := {r: answers[r].summary for r in needed if isinstance(answers[r], tasks.Failure)}:
        session.perform(dict.fromkeys(everyone, tasks.Commit(keep=False)), observer)
        raise inspection.failed(expression, errors, namespace)
    return sharded


def check_names(names: Sequence[str], pulling: bool = False) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            remedy = "Assign it to one, and give that."
            if pulling:
                remedy = "For an expression, give a name too: `%dist pull NAME=EXPR`."
            raise BadOption(f"{name!r} is not a variable's name. {remedy}")


def _nearby(session: Session, ranks: Sequence[int]) -> int:
    """Count the ranks if all are on this host, or else give 0."""
    return len(ranks) if session.nearby else 0


def _send(
    session: Session,
    packed: "Packed",
    task: type[tasks.Push | tasks.CallFunction],
    ranks: Sequence[int],
    observer: Observer,
    progress: "Progress" = lambda done, total: None,
    **rest: Any,
) -> Result:
    frames, sent = packed.take_chunk(), 0
    try:
        while frames and (sent or packed.frames):  # A single one goes with the task itself.
            session.perform(dict.fromkeys(ranks, tasks.Deliver(not sent)), observer, frames)
            sent += sum(map(len, frames))
            progress(sent, packed.payload.nbytes)
            frames = packed.take_chunk()
        setting = autoreload.setting()
        work = {rank: task(packed.payload_for(index), setting) for index, rank in enumerate(ranks)}
        return session.perform(work, observer, frames, **rest)
    except BaseException:
        if packed.frames or sent or task is tasks.Push:
            _tidy(session, ranks)
        raise


def _arrivals(session: Session, result: Result, rank: int, observer: Observer) -> Iterator[Any]:
    """Fetch a rank's frames as they are needed."""
    while frames := result.frames.pop(rank):
        yield from frames
        result = session.perform({rank: tasks.Continue()}, observer)


def _sharded(
    session: Session,
    names: Sequence[str],
    ranks: Sequence[int],
    observer: Observer,
    namespace: Container[str] | None = None,
) -> list[bool]:
    """Say whether each name is sharded, and raise if one of these ranks lacks it."""
    answers = session.perform(dict.fromkeys(ranks, tasks.LookUp(names)), observer).values
    for index, name in enumerate(names):
        if lacking := [rank for rank in ranks if answers[rank][index] is None]:
            having = holders(session, name)
            if any(having.values()):
                remedy = "It is sharded, so it cannot be pulled without every rank's part."
            elif having:
                remedy = f"Pull it with `%dist pull {name} --rank {min(having)}`."
                if namespace is None:  # A script has none.
                    remedy = f"Pull it with rank={min(having)}."
            elif name in (namespace or ()):
                remedy = f"It exists only in the notebook. Send it with `%dist push {name}`."
            else:
                remedy = "Check the spelling."
            raise RankError(
                f"`{name}` is not defined on {ranksets.named(lacking)}. {remedy}", lacking
            )
    return [any(answers[rank][index] for rank in ranks) for index in range(len(names))]


def holders(session: Session, name: str) -> dict[int, bool]:
    """Find the free ranks that have this variable, and whether it is sharded there."""
    answers = session.query(dict.fromkeys(range(session.size), tasks.LookUp([name])), _HINT_SECONDS)
    return {rank: found[0] for rank, found in answers.items() if found and found[0] is not None}


def how_to_pull(session: Session, name: str) -> str:
    """Say how to fetch a variable that the notebook lacks, if any rank has it."""
    if name in _GIVEN_MODULES:
        return "Every rank has it already."
    having = sorted(holders(session, name))
    if not having:
        return ""
    only = "" if len(having) == session.size else f" --rank {having[0]}"
    where = f"`{name}` exists only on {ranksets.named(having)}."
    return f"{where} Fetch it with `%dist pull {name}{only}`."


def _collect(
    session: Session,
    result: Result,
    ranks: Sequence[int],
    doing: str,
    observer: Observer,
    namespace: dict[str, Any] | None,
) -> list[Any]:
    from nbdist.serialization import payload

    payloads = {rank: result.values[rank] for rank in ranks}
    try:
        return [
            payload.unpack(
                own,
                _arrivals(session, result, rank, observer),
                progress=_bar(f"{doing} from rank {rank}", session, observer, draws=True),
                namespace=namespace,
            )
            for rank, own in payloads.items()
        ]
    except FileNotFoundError:
        # A rank has died. Any task that it is given says so properly, and heals.
        session.perform(dict.fromkeys(ranks, tasks.Commit(keep=False)), observer)
        raise
    finally:
        observer.notice("")
        if lenders := [
            rank for rank, own in payloads.items() if own.address or own.nbytes > _KEPT_BYTES
        ]:
            _tidy(session, lenders)


def _tidy(session: Session, ranks: Sequence[int]) -> None:
    session.query(dict.fromkeys(ranks, tasks.Commit(keep=False)), _TIDY_SECONDS)


def _bar(doing: str, session: Session, observer: Observer, draws: bool) -> "Progress":
    """Make a progress bar. Without `draws` any thread may report, and the waiting one draws."""

    def show(done: int, total: int) -> None:
        if total >= _LARGE_BYTES:
            session.renew()
            bar = ("█" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "░")
            observer.notice(f"{doing} {bar} {wording.size(done)} of {wording.size(total)}")
            if draws:
                observer.tick()

    return show
