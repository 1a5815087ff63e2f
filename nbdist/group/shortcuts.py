"""Functions that look for a plan first, and run it without any of their own Python.

A shortcut's key is all that its function's checks can depend on: each tensor's dtype, shape and
device, the other arguments, the label and the default group. It calls its function instead for
what no plan covers: a user's thread, a sparse tensor, a guard, a tracer, a profiler or a mode.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from nbdist import probes
from nbdist.frames import is_users
from nbdist.group import operator_internals, torch_internals
from nbdist.group.dispatch import Dispatcher
from nbdist.group.ledger import current_label
from nbdist.group.records import GroupLog, Record
from nbdist.group.transports import native
from nbdist.group.works import TransferWork

if native.missing() is None:
    from nbdist import _native

F = TypeVar("F", bound=Callable[..., Any])


def shortcut(function: F, planner: Callable[..., Any] | None = None) -> F:
    """`planner` takes the same arguments, and gives None or (plan, inputs, outputs).

    Without one, the plan is learnt from a call: `function` must then do no more than check its
    arguments, and pass tensors to another shortcut. If it copies one, it gets no plan.
    """
    return function if native.missing() else _native.shortcut(function, planner)


def start(world: Any, group_type: type) -> None:
    """From now on, plans are for this world's groups."""
    if not native.missing():
        probes.FAST_PATH.run(_start, world, group_type)


def _start(world: Any, group_type: type) -> None:
    ledger, not_compiled = world.ledger, torch_internals.not_compiled
    _native.start_plans(
        owner=world,  # For its ledger and its tracer.
        # On a GPU, autograd makes the cell's calls from a thread of its own.
        is_autograds=not_compiled(
            lambda: torch_internals.in_backward() and not ledger.on_users_thread()
        ),
        find_backward_call=not_compiled(lambda record: ledger.find_backward_call(record)),
        log=GroupLog,
        record=Record,
        transfer=native.Transfer,
        transfer_work=TransferWork,
        is_users=not_compiled(lambda file: is_users(file)),
        label=current_label,
        tensor=torch.Tensor,
        parameter=torch.nn.Parameter,
        # Classes whose instances count by their identity, and questions that close the fast path.
        constants=(group_type, Dispatcher, torch.distributed.ReduceOp.RedOpType),
        vetoes=(
            operator_internals.is_profiling,
            operator_internals.count_dispatch_modes,
            operator_internals.has_function_mode,
        ),
        thread=threading.main_thread().ident or 0,
        **torch_internals.what_plans_depend_on(),
    )
    torch_internals.wrap_collectives(shortcut)


def forget() -> None:
    if not native.missing():
        _native.forget_plans()
