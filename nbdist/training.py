"""What a training loop tells nbdist. It works outside a distributed cell too."""

import atexit
import operator
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

_PRINT_SECONDS = 5.0
_RESERVED = ("rank", "time")
_MAX_NAME = 200


def safe_point() -> None:
    """Mark where a loop can be stopped or visited with every rank at the same place.

    Every rank must call it equally often. A loop with an optimiser has a safe point at its top
    already; once a cell calls this, only the marked ones count. Outside a cell it does nothing.

    >>> for step in range(3):
    ...     nbdist.safe_point()
    """
    on_safe_point()


def log(step: int | None = None, **values: Any) -> None:
    """Add numbers, or tensors of one element, to the chart under the cell.

    It makes no collective, and waits for neither the GPU nor the notebook. With no `step`, the
    count goes up whenever a name comes again. In a script, rank 0 prints them every few seconds.

    >>> for step in range(3):
    ...     nbdist.log(step=step, loss=1 / (step + 1))
    """
    if step is not None and not (type(step) is int and -(2**62) < step < 2**62):
        step = _whole(step)
    for key, value in values.items():
        if type(value) is not float or key in _RESERVED:
            values[key] = scalar(key, value)
    on_log(step, values)


log._torchdynamo_disable = True  # type: ignore[attr-defined]  # Compiled code calls it as it is.


def new_run(name: str | None = None) -> None:
    """Make what is logged from here on a new run, which the chart draws as a line of its own.

    Call it on every rank that logs. It makes no collective, and sets the count of steps back to
    0. A step that goes back, with no restore, begins a new run too.

    >>> for rate in (0.1, 0.01):
    ...     nbdist.new_run(f"lr={rate}")
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"nbdist.new_run needs text for a name, not {name!r}. Give `str()` of it.")
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME):
        raise ValueError(
            f"nbdist.new_run cannot use the name {name[:_MAX_NAME]!r}. Give one line of at most "
            f"{_MAX_NAME} printable characters, or no name."
        )
    on_new_run(str.__str__(name or ""))


new_run._torchdynamo_disable = True  # type: ignore[attr-defined]


def unwatched() -> AbstractContextManager[None]:
    """Hide a block's steps, passes and collectives from the training warnings. It may be nested."""
    return on_unwatched()


def _whole(step: Any) -> int:
    if getattr(step, "is_cuda", False):
        raise TypeError("nbdist.log would have to wait for the GPU to read `step`. Give an int.")
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"nbdist.log needs a whole number for `step`, not {step!r}.") from None
    if abs(number) >= 2**62:
        raise ValueError(f"nbdist.log cannot count to step {number}. Stay below 2**62.")
    return number


def scalar(key: str, value: Any) -> Any:
    """Give a value as a float, or else as a tensor on a GPU. Raise TypeError for any other."""
    if key in _RESERVED:
        raise TypeError(f"nbdist.log records `{key}` by itself. Call yours `my_{key}`, say.")
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor and hasattr(value, "placements"):
            if not all(placement.is_replicate() for placement in value.placements):
                raise TypeError(
                    f"nbdist.log makes no collective, and `{key}` is a DTensor placed as "
                    f"{value.placements}. Give its `.full_tensor()`."
                )
            value = value.to_local()
        if value.numel() == 1 and not (value.is_complex() or value.is_meta):
            return float(value.item()) if value.is_cpu else value.detach()
        what = f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    else:
        if numpy is not None and isinstance(value, numpy.generic | numpy.ndarray):
            value = value.item() if value.size == 1 else value
        if isinstance(value, Real):
            return float(value)
        what = f"a {type(value).__name__}"
    raise TypeError(
        f"nbdist.log takes real numbers and tensors of one, but `{key}` is {what}. "
        "Log a summary of it, such as its mean."
    )


class _Printer:
    """Where there is no chart."""

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}
        self._printed_at: float | None = None
        atexit.register(self.flush)

    def add(self, step: int | None, values: dict[str, Any]) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        self._latest |= values if step is None else {"step": step, **values}
        if self._printed_at is None or time.monotonic() - self._printed_at > _PRINT_SECONDS:
            self.flush()

    def new_run(self, name: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            self.flush()
            print(f"New run: {name}" if name else "New run", flush=True)
            self._printed_at = None

    def flush(self) -> None:
        latest, self._latest, self._printed_at = self._latest, {}, time.monotonic()
        shown = (f"{k} {v if k == 'step' else format(float(v), '.6g')}" for k, v in latest.items())
        if latest:
            print(*shown, sep="  ", flush=True)


_printer = _Printer()
# A rank replaces these.
on_safe_point: Callable[[], None] = lambda: None  # noqa: E731
on_unwatched: Callable[[], AbstractContextManager[None]] = nullcontext
on_log: Callable[[int | None, dict[str, Any]], None] = _printer.add
on_new_run: Callable[[str], None] = _printer.new_run
