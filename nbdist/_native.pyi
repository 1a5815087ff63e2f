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
    def post(
        self, number: int, is_send: bool, peer: int, tag: int, digest: int, tensor: Tensor, /
    ) -> None: ...
    def collect(self, awaited: int | None, timeout: float | None) -> list[tuple[int, int, bool]]:
        """Finished transfers, each as (number, peer, whether the two calls differed)."""

    def poll(self, awaited: int, /) -> list[tuple[int, int, bool]]:
        """As `collect`, but it waits only for a peer that is there already."""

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
