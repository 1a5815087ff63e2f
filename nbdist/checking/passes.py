"""Runs the user's step once, on a parallel model or on the reference, and shows its outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from nbdist.checking import sketches
from nbdist.checking.rehearsal import Rehearsal
from nbdist.checking.whole import Replica
from nbdist.group.torch_internals import in_backward
from nbdist.rank.isolation.modules import SCRIPTED
from nbdist.rank.state import names

Step = Callable[[Any, Any], Any]
OnOutput = Callable[[str, list[Tensor]], None]
MAX_CALLS = 32  # Of one module, whose outputs are compared.


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield a model's modules, under each of the names that they would have with no wrapper."""
    module = names.unwrapped(module.module if isinstance(module, Replica) else module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, joined(name, key))


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Give a model's parameters. One that is tied comes under each of its names."""
    return {
        joined(name, key): weight
        for name, module in named_modules(model)
        for key, weight in module._parameters.items()
        if weight is not None
    }


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def gradient_of(weight: Tensor) -> Tensor | None:
    gradient = getattr(weight, "main_grad", None)  # Where Megatron and its like add them up.
    return weight.grad if gradient is None else gradient


def run(step: Step, model: Any, batch: Any, rehearsal: Rehearsal) -> list[float]:
    """Call the step, and give its loss. A pipeline's stage may give none, or several."""
    with register_optimizer_step_pre_hook(_refuse_step), torch.enable_grad(), rehearsal:
        result = step(model, batch)
    if isinstance(result, Mapping) and "loss" in result:
        result = result["loss"]
    losses = result if isinstance(result, list) else [] if result is None else [result]
    for loss in losses:
        if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
            what = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else None
            raise TypeError(
                f"The step returned a {what or type(loss).__name__}. It must return its loss: one "
                "number, a list of the microbatches' losses, or None on a rank that has none."
            )
        if isinstance(loss, Tensor):
            rehearsal.note_type(loss.dtype)
    return [float(sketches.local(loss) if isinstance(loss, Tensor) else loss) for loss in losses]


def _refuse_step(optimizer: object, *_: Any) -> None:
    raise TypeError(
        f"The step called {type(optimizer).__name__}.step(), but must make only the forward and "
        "backward passes. Give the optimiser as `optimizer=`."
    )


@contextmanager
def showing_outputs(model: nn.Module, on_output: OnOutput) -> Iterator[None]:
    """Show each module's floating-point outputs as it returns, unless they are being recomputed."""

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not in_backward():
            leaves = [output] if isinstance(output, Tensor) else tree_leaves(output)
            on_output(name, [leaf for leaf in leaves if _is_comparable(leaf)])

    with ExitStack() as undo:
        for name, module in first_names(model).items():
            if takes_hooks(module):
                undo.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, SCRIPTED)


def first_names(model: nn.Module) -> dict[str, nn.Module]:
    """Give a model's modules, each under the first of its names."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for name, module in named_modules(model):
        found.setdefault(id(module), (name, module))
    return dict(found.values())


@contextmanager
def unseen(tensor: Tensor) -> Iterator[Tensor]:
    """Give this rank's numbers of an output, to be read outside autocast and dispatch modes."""
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield sketches.local(tensor)


def _is_comparable(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.numel() == 1:
        return False
    plain = type(value).__name__ in ("Tensor", "Parameter", "DTensor", "AsyncCollectiveTensor")
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return (
        plain
        and value.layout is torch.strided
        and not (wrapped or value.is_nested or value.is_meta)
    )
