"""Lets each of accelerate's training runs begin afresh, as it does in a process of its own.

accelerate keeps its settings, such as the precision, in state that all its objects share. A second
`Accelerator()` takes that over, whatever it is given.
"""

import functools
import gc
from types import ModuleType
from typing import Any
from weakref import WeakSet

from nbdist import probes
from nbdist.group.after_import import after_import
from nbdist.group.world import World


def watch(world: World) -> None:
    after_import("accelerate.accelerator", functools.partial(probes.ACCELERATE.run, _watch, world))


def _watch(world: World, module: ModuleType) -> None:
    init, alive = module.Accelerator.__init__, WeakSet[Any]()

    def last_run_is_over() -> bool:
        """Say whether the last run has ended its training or its group, or lost its Accelerator."""
        begun_in = module.AcceleratorState._shared_state.get("nbdist_script")
        if begun_in is not None and begun_in == world.scripts_ended:
            gc.collect()
            return not alive
        return begun_in is not None

    @functools.wraps(init)
    def begin(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if last_run_is_over():
            module.AcceleratorState._reset_state()
            module.GradientState._reset_state()
            alive.clear()
        init(accelerator, *args, **kwargs)
        module.AcceleratorState._shared_state["nbdist_script"] = world.scripts_ended
        alive.add(accelerator)

    module.Accelerator.__init__ = begin
