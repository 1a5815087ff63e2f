"""A set of running ranks, and what can be done with them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from nbdist import ranksets
from nbdist.client import jobs, metrics, push_pull
from nbdist.client.output.console import Console
from nbdist.client.session import Session
from nbdist.protocol.options import read
from nbdist.protocol.status import RankStatus
from nbdist.ranksets import Ranks


class Cluster:
    """Running ranks. Get one from `nbdist.start` or `nbdist.attach`.

    A fault raises a `nbdist.DistributedError` once the ranks are ready again. Any thread may use
    it, and jobs run in the order of their arrival. `with` stops the ranks at its end, or
    detaches if they have a name.

    >>> import nbdist
    >>> with nbdist.start(n=2) as cluster:
    ...     cluster.push({"scale": 3})
    ...     cluster.run("y = rank * scale")
    ...     cluster.pull("y")
    [0, 3]
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, code: str, ranks: Ranks = None, timeout: float | None = None) -> None:
        """Run code as a `%%distributed` cell would, printing what the ranks print."""
        if not isinstance(code, str):
            raise TypeError(f"run takes code as text, not {code!r}. For a function, use call.")
        session = self._session
        chosen = ranksets.parse(ranks, session.size)
        with Console() as console:
            session.run_cell(code, chosen, console, timeout=timeout)

    def submit(self, code: str) -> jobs.Job:
        """Start code on every rank, in the background. It prints as `run` does.

        Meanwhile `run`, `call`, `push` and `pull` are served at its next safe point.
        """
        if not isinstance(code, str):
            raise TypeError(f"submit takes code as text, not {code!r}.")
        session, console = self._session, Console()
        cell = session.cell(code, range(session.size), background=True)
        return jobs.start(session, cell, console, lambda *_: console.close())

    def metrics(self) -> list[dict[str, float]]:
        """What `nbdist.log` was given: a dict for each call, with its `rank`, `step` and `time`."""
        return metrics.rows(self._session)

    def call(
        self, function: Callable[..., Any], /, *args: Any, ranks: Ranks = None, **kwargs: Any
    ) -> list[Any]:
        """Call `function(*args, **kwargs)` on each rank. Gives the results by rank."""
        if not callable(function):
            raise TypeError(f"call takes a function, not {function!r}. For code as text, use run.")
        chosen = ranksets.parse(ranks, self._session.size)
        with Console() as console:
            return push_pull.call(self._session, (function, args, kwargs), chosen, console)

    def push(self, variables: Mapping[str, Any], ranks: Ranks = None) -> None:
        """Set variables on the ranks: all of them on every one, or else none."""
        chosen = ranksets.parse(ranks, self._session.size)
        with Console() as console:
            push_pull.push(self._session, variables, chosen, console)

    def pull(self, name: str, rank: int | None = None) -> Any:
        """A variable's values by rank, or one rank's. Sharded state comes as one whole value."""
        with Console() as console:
            (value,) = push_pull.pull(self._session, [name], rank, console).values()
        return value

    def status(self) -> list[RankStatus]:
        """How each rank stands now. Any thread may ask, even while code runs."""
        return self._session.status()

    def stacks(self) -> str:
        """Every rank's Python stack, merged where alike. Any thread may ask."""
        return self._session.stacks().text

    def restart(self, ranks: Ranks = None, **options: Any) -> None:
        """Get fresh ranks, changing any of `start`'s options; or replace only `ranks`."""
        with Console() as console:
            self._session.restart(ranks, read(**options), console)

    def stop(self) -> None:
        """End the ranks, and everything that they started."""
        self._session.stop()

    def detach(self) -> None:
        """Leave a named cluster running, for a later `nbdist.attach`."""
        self._session.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.leave()

    def __repr__(self) -> str:
        session = self._session
        name = "" if session.name is None else f" {session.name!r}"
        return f"<nbdist.Cluster{name}: {'detached' if session.detached else session.summary()}>"
