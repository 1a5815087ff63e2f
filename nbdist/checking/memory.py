"""Refuses a reference that the memory cannot hold, before the kernel ends the process for it."""

import torch
from torch import Tensor, nn

from nbdist import cgroups
from nbdist.diagnostics.wording import size

REMEDY = "Check a smaller batch, or a model with fewer layers: a mistake shows there too."
_BETWEEN_LOOKS = 2**26
_SPARE_OUTPUTS = 4  # A backward pass holds a few gradients of an output's size at once.


def shortage(model: nn.Module, is_copied: bool, is_stepped: bool) -> str:
    """Say so if there is no room for a whole model's gradients, and its copy and optimiser."""
    weights = list(model.parameters())
    trained = sum(each.numel() * each.element_size() for each in weights if each.requires_grad)
    needed = trained * (4 if is_stepped else 1)  # With the weights as they were, and Adam's two.
    needed += is_copied * sum(each.numel() * each.element_size() for each in weights)
    if needed > (free := _free(device := weights[0].device)):
        return (
            f"The reference does not fit in memory. It needs {size(needed)} on {device} before any "
            f"activation, and {size(free)} is free. {REMEDY}"
        )
    return ""


def is_exhausted(error: BaseException) -> bool:
    refused = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return refused or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Watch:
    """Follows the host's memory through a forward pass. A GPU's allocator refuses by itself."""

    def __init__(self) -> None:
        self._unseen = 0

    def note(self, output: Tensor) -> None:
        self._unseen += output.numel() * output.element_size() * output.is_cpu
        if self._unseen >= _BETWEEN_LOOKS:
            if (free := cgroups.free_memory()) < _SPARE_OUTPUTS * self._unseen:
                raise MemoryError(f"only {size(free)} is left")
            self._unseen = 0


def _free(device: torch.device) -> int:
    if device.type != "cuda":
        return cgroups.free_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
