"""Tells what each storage is for: a parameter, a gradient, optimiser state or an activation."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist import probes
from nbdist.rank.state import tensors
from nbdist.serialization import references
from nbdist.serialization.references import INDEX, Steps, Trail

# As in `Split`. A storage with several purposes counts for the first: a view of a weight that a
# graph has saved is still a parameter.
PARAMETER, GRADIENT, STATE, ACTIVATION, REST = range(5)


class Purposes:
    """Is shown each tensor once, and gives each storage's purpose by its address."""

    def __init__(self) -> None:
        self._found: dict[int, int] = {}

    def __getitem__(self, address: int) -> int:
        return self._found.get(address, REST)

    def see(self, tensor: Tensor, name: Any) -> None:
        """Note a tensor, which goes by `name` in its holder."""
        if tensor.grad_fn is not None:
            self.note(tensor, ACTIVATION)
        elif tensor.requires_grad or _is_parameter(tensor):
            self.note(tensor, PARAMETER)
        elif name == "unsharded_accumulated_grad":  # FSDP2's, while it does not synchronise.
            self.note(tensor, GRADIENT)

    def see_optimizer(self, optimizer: Optimizer) -> None:
        roots = references.roots({"": references.attributes(optimizer).get("state")})
        for value, _ in references.search(roots, _items, {}):
            if issubclass(type(value), Tensor):
                self.note(value, STATE)

    def note(self, tensor: Tensor, purpose: int) -> None:
        for address in _addresses(tensor):
            self._found[address] = min(purpose, self[address])


def bucket_bytes(models: Iterable[DistributedDataParallel]) -> int:
    """Add up the buckets into which DDP copies gradients, where those are not views of them."""
    copying = (vars(each) for each in models if not vars(each).get("gradient_as_bucket_view"))
    if not probes.DDP.holds():
        return 0
    weights = (weight for own in copying for weight in own.get("_module_parameters", ()))
    return sum(weight.nbytes for weight in weights if weight.requires_grad)


def _is_parameter(tensor: Tensor) -> bool:
    """Tell a parameter, even a frozen one. A DTensor is one by a flag, and not by its class."""
    kind = type(tensor)
    return kind is not Tensor and (
        nn.Parameter in kind.__mro__ or "_is_param" in (references.own_dict(tensor) or ())
    )


def _items(value: Any, trail: Trail) -> Steps:
    return [(INDEX, references.items(value) or ())]


def _addresses(tensor: Tensor) -> Iterator[int]:
    if inner := tensors.wrapped(tensor):
        for each in inner.values():
            if isinstance(each, Tensor):
                yield from _addresses(each)
    else:
        with suppress(RuntimeError):  # Some kinds have no storage to ask.
            yield tensor.untyped_storage().data_ptr()
