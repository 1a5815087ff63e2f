"""Settings that a rank reads from its environment once, and what a cell is told about them."""

import os
import shlex
import sys
from collections.abc import Sequence

import torch

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_READ_AT_START = (
    "NCCL_", "TORCH_NCCL_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_", "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING",
)  # fmt: skip


def choose_gpu(device: torch.device, chosen: Sequence[int]) -> torch.device:
    """Hide all but the `chosen` GPUs, so that `LOCAL_RANK` counts those, as under torchrun.

    Gives `device` as it is numbered then. CUDA must not have been used yet.
    """
    if not chosen:
        return device
    gpus = list(dict.fromkeys(chosen))
    names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else None
    os.environ[_VISIBLE] = ",".join(names[gpu] if names else str(gpu) for gpu in gpus)
    return torch.device("cuda", gpus.index(device.index))


class LateSettings:
    """Tells a cell on a GPU rank that CUDA or NCCL has read a setting before the cell made it."""

    def __init__(self, in_script: bool) -> None:
        self._known, self._in_script = _read(), in_script

    def before_group(self) -> None:
        """Refuse a script that has chosen other GPUs than those that it would use."""
        if (chosen := os.environ.get(_VISIBLE)) != self._known.get(_VISIBLE):
            raise RuntimeError(
                f"CUDA had started before the script set {_VISIBLE}={chosen}. Set it for the "
                "command instead, and choose each rank's GPU by LOCAL_RANK."
            )
        self.after_cell()

    def after_cell(self) -> None:
        known, self._known = self._known, _read()
        if late := {name: value for name, value in self._known.items() if known.get(name) != value}:
            flags = " ".join(f"--env {shlex.quote(f'{k}={v}')}" for k, v in late.items())
            who, how = (
                ("the script", "nbdist run") if self._in_script else ("this cell", "%dist restart")
            )
            print(
                f"CUDA and NCCL had started before {who} set {', '.join(late)}. For that to "
                f"take effect, run `{how} {flags}`.",
                file=sys.stderr,
            )


def advice_on_sharing(summary: str, device: torch.device, local_rank: int) -> str:
    """Give advice for an error that asked for a GPU that does not exist, or else nothing."""
    if "invalid device ordinal" not in summary or local_rank < torch.cuda.device_count():
        return ""
    return (
        f"\nRanks share GPUs here, so this one has LOCAL_RANK={local_rank} and no GPU of that "
        f"number. Its own is `device`, which is {device}."
    )


def _read() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(_READ_AT_START)}
