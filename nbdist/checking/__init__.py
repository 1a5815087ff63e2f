"""Checks a parallel model's step against the same step in one process.

Every rank records its own pass as sketches (`recording`), and sends them to one rank. That one
finds where each weight came from (`pairing`), runs the `reference`, and gives the `verdict`.
"""

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from nbdist import probes, training
from nbdist.checking import arguments, memory, passes, recording, verdict, whole
from nbdist.checking.errors import CannotCheck, NotAlone
from nbdist.checking.keeping import kept
from nbdist.checking.recording import Recording
from nbdist.checking.reference import Reference
from nbdist.client.views.check import Report
from nbdist.collectives import objects
from nbdist.collectives.env import get_rank
from nbdist.collectives.group_view import own_device
from nbdist.frames import is_users
from nbdist.rank.integrations import optimizers
from nbdist.rank.isolation import same_random_state


def check(
    step: passes.Step,
    model: nn.Module,
    batch: Any,
    reference: nn.Module | None = None,
    *,
    reference_step: passes.Step | None = None,
    whole_batch: Any = None,
    optimizer: Any = None,
) -> Report:
    """Say whether `step(model, batch)` computes what one process would. Call it on every rank.

    `step` makes a forward and a backward pass, and returns the loss. It is run on the `reference`
    too, which is by default a whole copy of a DDP, FSDP2 or DTensor model, with the `whole_batch`,
    by default the ranks' distinct batches joined. A step that makes collectives of its own needs a
    `reference_step` without them. With `optimizer`, the weights after a step are compared as well.

    The report is true if all agrees, and is the same on every rank. Nothing is left changed.

    >>> def step(model, batch):
    ...     loss = model(batch).square().mean()
    ...     loss.backward()
    ...     return loss
    >>> model = torch.nn.Linear(4, 4)
    >>> if nbdist.get_world_size() > 1:
    ...     model = torch.nn.parallel.DistributedDataParallel(model)
    >>> nbdist.check(step, model, torch.ones(2, 4) * nbdist.get_rank()).ok
    True
    """
    probes.CHECK.require()
    rank, device = get_rank(), own_device()
    with _unnoticed(device):
        judge = arguments.agree(step, model, reference, whole_batch, optimizer)
        made = recording.record(rank, step, model, batch, optimizer, device)
        gathered = whole.gather(model, keep=rank == judge.rank) if judge.copies else {}
        sent = None if judge.has_batch else whole.sendable(batch)
        result = None
        if received := objects.gather_object((made, sent), judge.rank):
            given = reference, reference_step or step, whole_batch
            result = _judge(model, optimizer, *given, gathered, received)
        result = objects.broadcast_object(result, judge.rank)
    if not isinstance(result, Report):
        gathered.clear()  # The error's traceback would keep them alive.
        raise ValueError(result)
    return result


def _judge(
    model: nn.Module,
    optimizer: Any,
    reference: nn.Module | None,
    step: passes.Step,
    batch: Any,
    gathered: Mapping[int, torch.Tensor],
    received: Sequence[tuple[Recording, Any]],
) -> Report | str:
    """Give the report, or else the reason why there is none."""
    recordings, batches = zip(*received, strict=True)
    try:
        batch, joined = whole.join(batches) if batch is None else (batch, 0)
        one = whole.copy_of(model, gathered) if reference is None else reference
        with _left_alone(model, one), kept(model, optimizer) as state:
            ready = Reference(whole.wrapped_like(one, model), step, batch, state)
            return verdict.judge(ready, recordings, joined, arguments.is_data_parallel(model))
    except Exception as error:
        return _cause(error, is_copy=reference is None)


@contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """Keep a check from the random state, the compiler, the warnings and the count of steps."""
    with ExitStack() as undo:
        undo.enter_context(same_random_state(device))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(optimizers.rehearsed())
        undo.enter_context(training.unwatched())
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _left_alone(model: nn.Module, reference: nn.Module) -> Iterator[None]:
    """Stop a step that runs the parallel model when it is given the reference."""

    def refuse(*_: Any) -> None:
        raise CannotCheck(
            "The step ran the parallel model when it was given the reference. Have it use its "
            "first argument, or give a `reference_step=` that does."
        )

    shared = set(map(id, reference.modules()))
    with ExitStack() as undo:
        for module in (model, *model.children()):
            if id(module) not in shared and passes.takes_hooks(module):
                undo.enter_context(module.register_forward_pre_hook(refuse, prepend=True))
        yield


def _cause(error: Exception, is_copy: bool) -> str:
    """Say why the reference could not be run, in words that every rank can raise."""
    if isinstance(error, CannotCheck):
        return str(error)
    if memory.is_exhausted(error):
        said = str(error).partition(". ")[0]
        return f"The reference does not fit in memory ({said}). {memory.REMEDY}"
    remedy = "Give a `reference_step=` that suits one process"
    if is_copy:
        remedy += ", or, if the model's own layers are split by hand, the whole one as `reference=`"
    what = f"failed with {type(error).__name__}: {error}"
    if isinstance(error, NotAlone):
        what = f"called {error}, but runs in one process"
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if is_users(each.filename)]
    line = f"\n  in {own[-1].name}, line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"The reference's step {what.rstrip('.')}.{line}\n{remedy}."
