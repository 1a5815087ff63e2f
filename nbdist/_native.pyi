"""The compiled extension: see extension/bindings/. Streams are CUDA's raw handles."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, overload

from torch import Tensor

Dtype = Enum(
    "Dtype", "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
)
Op = Enum("Op", "sum product min max avg band bor bxor")

class Reduction:
    def __init__(self, dtype: Dtype, op: Op, /) -> None: ...

class SegmentLayout:
    def __init__(self, ranks: int, slot_bytes: int, on_gpu: bool, oversubscribed: bool) -> None: ...
    def segment_bytes(self) -> int: ...

class ControlBlock:
    @staticmethod
    def create(layout: SegmentLayout, /) -> ControlBlock: ...
    @staticmethod
    def join(address: str, layout: SegmentLayout, rank: int, /) -> ControlBlock: ...
    def address(self) -> str: ...
    def stop_offering(self) -> None: ...

class Runtime: ...

class GpuMemory:
    @staticmethod
    def allocate(control: ControlBlock, runtime: Runtime, /) -> GpuMemory: ...
    def handle(self) -> bytes: ...
    def connect(self, handles: Sequence[bytes], /) -> None: ...

class Group:
    @overload
    def __init__(self, control: ControlBlock, /) -> None: ...
    @overload
    def __init__(
        self, control: ControlBlock, memory: GpuMemory, transfer_stream: int, /
    ) -> None: ...
    def serve(self) -> list[int]:
        """Move what callers leave open, until some watched transfers end. Gives their numbers."""

    def abort(self) -> None: ...
    def close(self) -> None: ...

class Operation:
    """All of a call but its tensors. `sends` and `receives` cut an all_to_all_single, in bytes."""

    def __init__(
        self,
        group: Group,
        name: str,
        digest: int,
        root: int,
        tag: int,
        reductions: Sequence[Reduction],
        sends: Sequence[int],
        receives: Sequence[int],
        timeout: float | None,
    ) -> None: ...
    def run(
        self, inputs: list[Tensor], outputs: list[Tensor], stream: int, resumed: bool
    ) -> None: ...

class Posted:
    """A send or receive, which begins as this is made. Its tensor lives until it has ended."""

    def __init__(self, operation: Operation, tensor: Tensor, /) -> None: ...
    def is_over(self) -> bool:
        """Whether it has ended or been aborted."""

    def poll(self) -> bool:
        """As `is_over`, after moving the group's transfers a step."""

    def wait(self, timeout: float | None) -> None:
        """Return once it is over, or raise TimeoutError."""

    def watch(self, number: int, /) -> None: ...
    def error(self) -> Exception | None: ...
    def peer(self) -> int: ...
    def finished_at(self) -> float: ...

def finish_transfer(work: Any, /) -> bool:
    """Do the whole of a TransferWork's wait, if that takes only a moment."""

def run_signal_handlers() -> None: ...
def shortcut(function: Callable[..., Any], planner: Callable[..., Any] | None = None) -> Any: ...
def start_plans(**context: Any) -> None: ...
def forget_plans() -> None: ...
def count_plans() -> tuple[int, int]:
    """How many are cached, and how many calls they have run."""

def built_with_cuda() -> bool: ...
def cuda_problem(gpu: int, /) -> str:
    """Why the kernels cannot run on that GPU, or "" if they can."""

def cuda_runtime(gpu: int, /) -> Runtime: ...
def emulated_runtime() -> Runtime: ...
def pack(
    tensors: list[Tensor], bucket: Tensor, stream: int, emulated: Runtime | None = None
) -> None: ...
def unpack(
    bucket: Tensor, tensors: list[Tensor], stream: int, emulated: Runtime | None = None
) -> None: ...
