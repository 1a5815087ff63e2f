"""Asks the ranks what they hold, for `show`, `memory`, `free` and `debug`.

The ranks make no calls to each other for these. Only the chunks whose digests differ travel, and
they come here, so inspection works with any backend and leaves the groups' counts alone.
"""

import math
import pickle
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from nbdist import ranksets
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.errors import RankError
from nbdist.protocol import tasks
from nbdist.protocol.summaries import CHUNK, Chunk, Freed, Holdings
from nbdist.ranksets import BadOption

if TYPE_CHECKING:
    from nbdist.diagnostics.comparison import Compared, Comparison, Copy

MAX_PARTS = 6  # Of which the difference is measured,
MAX_COPIES = 4  # and for each, of this many copies.
_TENSORS_VALUES, _TREES_VALUES = 2**26, 2**22  # The most that are fetched, from all ranks together.
_CHUNKS_PER_ROUND = 8

Wanted = tuple["Compared", int, list["Copy"]]  # A part, a chunk's number, and who differs there.


def show(
    session: Session,
    expression: str,
    ranks: Sequence[int],
    observer: Observer,
    notebook_names: Container[str] = (),
) -> "Comparison":
    from nbdist.diagnostics.comparison import Comparison

    with session.transaction():
        answers = session.perform(dict.fromkeys(ranks, tasks.Show(expression)), observer).values
        found = Comparison(expression, {r: pickle.loads(answer) for r, answer in answers.items()})
        wanted = _affordable(found)
        while some := list(islice(wanted, _CHUNKS_PER_ROUND)):
            _compare(session, some, observer)
        session.perform(dict.fromkeys(ranks, tasks.FetchChunks((), last=True)), observer)
    if not found.summaries:
        raise failed(expression, found.errors, notebook_names)
    return found


def memory(session: Session, ranks: Sequence[int], observer: Observer) -> dict[int, Holdings]:
    return session.perform(dict.fromkeys(ranks, tasks.ListMemory()), observer).values


def free(session: Session, ranks: Sequence[int], observer: Observer) -> dict[int, Freed]:
    return session.perform(dict.fromkeys(ranks, tasks.FreeMemory()), observer).values


def debug(session: Session, rank: int | None, observer: Observer) -> None:
    """Debug a rank: by default the lowest that raised, or else was released or interrupted."""
    status = session.cluster_status()
    raised, ranks = status.raised, [*status.raised, *status.cell_ranks]
    if rank is not None:
        ranks = [each for each in ranksets.parse([rank], session.size, "RANK") if each in ranks]
    for each in dict.fromkeys(ranks):
        if session.perform({each: tasks.PostMortem()}, observer).values[each]:
            return
    if raised and (rank is None or rank in raised):
        raise BadOption("The traceback is gone: `%dist free` or a later cell has dropped it.")
    if rank is None:
        raise BadOption("No rank raised in the last distributed cell, so there is none to debug.")
    others = f" Debug {ranksets.named(raised)}." if raised else ""
    raise BadOption(f"rank {rank} did not raise, and was not left waiting on a line.{others}")


def failed(expression: str, errors: dict[int, str], notebook_names: Container[str]) -> RankError:
    lines = [f"`{expression}` failed on {ranksets.named(errors)}."]
    lines += wording.table((rank, [error]) for rank, error in errors.items())
    for error in dict.fromkeys(errors.values()):
        if (
            error.startswith("NameError: name '")
            and (name := error.split("'")[1]) in notebook_names
        ):
            lines.append(f"`{name}` exists only in the notebook. Send it with `%dist push {name}`.")
    return RankError("\n".join(lines), errors)


def _affordable(found: "Comparison") -> Iterator[Wanted]:
    """Choose each copy's first differing chunk, and then as many as the part's share buys."""
    from nbdist.diagnostics.comparison import differing_chunks

    parts = found.differing()[:MAX_PARTS]
    for part in parts:
        left = _TENSORS_VALUES if len(found.parts) == 1 else _TREES_VALUES // len(parts)
        begun: set[Copy] = set()
        copies = [copy for copy in part.odd[:MAX_COPIES] if copy.comparable]
        for number, differing in differing_chunks(copies):
            if differing := [copy for copy in differing if left > 0 or copy not in begun]:
                begun.update(differing)
                left -= (len(differing) + 1) * min(CHUNK, math.prod(differing[0].value.shape))
                yield part, number, differing


def _compare(session: Session, wanted: Sequence[Wanted], observer: Observer) -> None:
    asked: dict[int, dict[Any, None]] = {}
    for part, number, copies in wanted:
        for copy in [*copies, *(copy.unlike for copy in copies if copy.unlike)]:
            asked.setdefault(copy.ranks[0], {})[part.path, number] = None
    work = {rank: tasks.FetchChunks(list(chunks), last=False) for rank, chunks in asked.items()}
    answers = {r: pickle.loads(a) for r, a in session.perform(work, observer).values.items()}

    def unchanged(copy: Any, part: "Compared", number: int) -> Chunk | None:
        chunk = answers[copy.ranks[0]].get((part.path, number))
        return chunk if chunk and chunk.digest == copy.value.digests[number] else None

    for part, number, copies in wanted:
        for copy in copies:
            own, other = (unchanged(each, part, number) for each in (copy, copy.unlike))
            if own is None or other is None:  # A thread or a job has moved it on, so say no more.
                copy.difference = None
            elif copy.difference is not None:
                copy.difference.add(own.start, own.values, other.values)
