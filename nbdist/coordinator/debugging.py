"""Connects a client's graphical debugger to the ranks that run its program."""

from nbdist.coordinator import events
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.protocol import debugging
from nbdist.protocol.debugging import Breakpoints, Json, Pause

_TOGETHER_SECONDS = 0.5  # Ranks that pause within this time of each other are shown at once.


class Debugging:
    """Passes on commands, and tells the client which ranks are paused."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._client: str | None = None
        self._shown: dict[int, Pause] = {}
        self._left: dict[str, int] = {}  # The last pause that each engine was told to leave.
        self._changed_at: float | None = None

    def set(self, client: str, breakpoints: Breakpoints | None) -> None:
        """Change a client's breakpoints, also in a program that runs. None lets that go on."""
        cluster, task = self._cluster, self._cluster.task
        cluster.breakpoints.pop(client, None)
        if breakpoints is not None:
            cluster.breakpoints[client] = breakpoints
        if task is not None and task.debugger == client:
            cluster.tell(debugging.Debug(task.id, breakpoints))

    def command(self, request: debugging.Commands) -> Steps[dict[int, Json | None]]:
        cluster, tickets = self._cluster, {}
        for rank in cluster.ranks:
            if (command := request.by_rank.get(rank.rank)) and rank.exit is None:
                if command.name in debugging.MOVES and rank.pause is not None:
                    self._left[rank.engine] = rank.pause.number
                tickets[rank.rank] = cluster.ask(rank.engine, command)
        answers = yield from cluster.answers(tickets.values(), debugging.ANSWER_SECONDS)
        return dict.fromkeys(request.by_rank) | dict(zip(tickets, answers, strict=True))

    def attend(self) -> None:
        cluster, now = self._cluster, self._cluster.clock.monotonic()
        if not (cluster.breakpoints or self._shown):
            return
        paused = {
            rank.rank: rank.pause
            for rank in cluster.ranks
            if rank.pause and rank.pause.number > self._left.get(rank.engine, 0)
        }
        if paused == self._shown:
            self._changed_at = None
            return
        self._changed_at = now if self._changed_at is None else self._changed_at
        more_may_come = any(rank.busy and rank.rank not in paused for rank in cluster.ranks)
        if paused and more_may_come and now - self._changed_at < _TOGETHER_SECONDS:
            return
        self._client = (cluster.task and cluster.task.debugger) or self._client
        self._shown, self._changed_at = paused, None
        if self._client in cluster.breakpoints:
            cluster.post(events.ToClient(self._client, 0, debugging.Paused(paused)))
