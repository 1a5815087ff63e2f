"""A GPU rank's part in an abort: freeze and answer, and end the kernels when told to."""

import threading
from collections.abc import Callable
from typing import Any

from nbdist.group import device_waits
from nbdist.group.step_guard import StepGuard
from nbdist.group.transports.base import TransportThread
from nbdist.group.transports.nccl import NcclTransport
from nbdist.group.world import World
from nbdist.protocol.control import Abort, Frozen, Release


class GpuAborts:
    """The link's thread calls it. Orders take effect in the order of their arrival."""

    def __init__(self, world: World, steps: StepGuard, tell: Callable[[Any], None]) -> None:
        self._world, self._steps, self._tell = world, steps, tell
        self._frozen: dict[int, list[NcclTransport]] = {}  # By round, until they are released.
        self._worker: threading.Thread | None = None

    def freeze(self, order: Abort) -> None:
        earlier = self._worker if self._worker and self._worker.is_alive() else None
        if self._steps.begin_abort() or earlier:
            self._worker = TransportThread(self._freeze_later, "nbdist-freeze", order, earlier)
            self._worker.start()
        else:
            self._freeze(order)

    def release(self, order: Release) -> None:
        if self._worker is not None and self._worker.is_alive():  # We were too late to answer.
            earlier = self._worker
            self._worker = TransportThread(self._release_later, "nbdist-freeze", order, earlier)
            self._worker.start()
        else:
            self._release(order)

    def _freeze(self, order: Abort) -> None:
        world = self._world
        with self._steps.aborting(order.after_death):
            if order.only_nccl:
                groups = world.freeze(order.generation, order.groups or ())
            else:
                groups = world.abort(order.generation, order.groups)
            self._frozen[order.round] = [each for each in world.on_nccl(groups) if each.frozen]
        self._tell(Frozen(order, groups, self._steps.has_stuck_steps()))

    def _release(self, order: Release) -> None:
        if self._world.rank in order.exposed:
            self._steps.give_up()
        for each in [each for each in self._frozen if each <= order.round]:
            for transport in self._frozen.pop(each):
                transport.release()

    def _freeze_later(self, order: Abort, earlier: threading.Thread | None) -> None:
        """Off the link's thread, since seeing to a queued step can take seconds."""
        with device_waits.without_garbage_on_this_thread():
            if earlier is not None:
                earlier.join()
            self._freeze(order)

    def _release_later(self, order: Release, earlier: threading.Thread) -> None:
        earlier.join()
        self._release(order)
