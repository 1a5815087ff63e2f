"""Blocks: the runs of memory that travel beside a pickle, each a NumPy array or a tensor."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Block = Any

_HUGE_PAGE_BYTES = 2 * 2**20
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 14, 23, 25
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class Spec(NamedTuple):
    """What a receiver must allocate. `dtype` is torch's, or None for an array of bytes."""

    nbytes: int
    dtype: Any = None
    shape: tuple[int, ...] = ()
    on_gpu: bool = False


def allocate(specs: list[Spec], device: Any = None) -> list[Block]:
    """Empty blocks. Those that were on a GPU go on `device`, or on the CPU if that is None."""
    if all(spec.dtype is None for spec in specs):
        return [np.empty(spec.nbytes, np.uint8) for spec in specs]
    import torch

    cpu = torch.device("cpu")
    gpu = cpu if device is None else torch.device(device)
    blocks: list[Block] = [
        np.empty(nbytes, np.uint8)
        if dtype is None
        else torch.empty(shape, dtype=dtype, device=gpu if on_gpu else cpu)
        for nbytes, dtype, shape, on_gpu in specs
    ]
    _use_huge_pages(
        (block.data_ptr(), spec.nbytes)
        for spec, block in zip(specs, blocks, strict=True)
        # NumPy does this for its own.
        if spec.nbytes >= _HUGE_PAGE_BYTES and spec.dtype is not None and block.is_cpu
    )
    return blocks


def _use_huge_pages(spans: Iterable[tuple[int, int]]) -> None:
    """Each span is an address and a length. Faulting in small pages costs more than the copy."""
    end = 0
    for address, nbytes in sorted(spans):
        _advise(address, nbytes, _MADV_HUGEPAGE)
        if address - end <= 2 * mmap.PAGESIZE:
            # The allocator's header between two blocks has already split the page that they share.
            _advise(address - address % _HUGE_PAGE_BYTES, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)
        end = address + nbytes


def fault_in(memory: memoryview) -> None:
    """Get fresh pages all at once. One by one, they cost more than the copy that fills them."""
    if len(memory) >= _HUGE_PAGE_BYTES:
        _advise(
            ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory), _MADV_POPULATE_WRITE
        )


def _advise(address: int, nbytes: int, advice: int) -> None:
    """Only a hint, so a kernel that does not know it may refuse."""
    if _libc is not None:
        start = address - address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), advice)


def in_host_memory(block: Block) -> bool:
    return isinstance(block, np.ndarray) or block.is_cpu


def memory_of(block: Block) -> memoryview:
    """The bytes of a block in host memory, which the result keeps alive."""
    if isinstance(block, np.ndarray) and block.flags.writeable:
        return block.data
    # Tensor.numpy() would leave the storage unable to resize, which FSDP depends on. And torch
    # warns of a read-only buffer, even one that it will only send.
    address = block.ctypes.data if isinstance(block, np.ndarray) else block.data_ptr()
    window: Any = (ctypes.c_ubyte * block.nbytes).from_address(address)
    window.owner = block
    return memoryview(window).cast("B")
