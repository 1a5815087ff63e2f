"""CUDA tensors among ranks that share a GPU.

A call starts after the work that its caller had queued on the current stream. It completes only
when the GPU has finished with it, so its result is ready for any stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbdist import _native
from nbdist.group.calls import Call
from nbdist.group.transports.base import TransportContext
from nbdist.group.transports.native_host import HostTransport


class _StreamOrdered(HostTransport):
    def __init__(
        self, context: TransportContext, group: Callable[[int], _native.Group], note: str = ""
    ) -> None:
        # torch.cpu has the same names, with streams that do nothing.
        self._streams: Any = torch.get_device_module(context.device)
        self._gpu = context.device if context.device.type == "cuda" else -1
        with torch.cuda.device(self._gpu):
            self._collective_stream = self._streams.Stream(priority=-1)
            self._transfer_stream = self._streams.Stream(priority=-1)
        super().__init__(context, group(_handle(self._transfer_stream)), note)

    def route(self, call: Call, blocking: bool) -> None:
        return None

    def defer(self, call: Call) -> Callable[[], None]:
        inputs_ready = self._current_stream().record_event()

        def run() -> None:
            with self._completing_on(self._collective_stream):
                self._collective_stream.wait_event(inputs_ready)
                self.run(call)

        return run

    def _prepare_transfer(self, call: Call) -> Callable[[], None] | None:
        write_back = self._swap_tensors(call)
        self._transfer_stream.wait_stream(self._current_stream())
        if write_back is None or not call.outputs:
            return None

        def complete() -> None:
            with self._completing_on(self._transfer_stream):
                write_back()

        return complete

    def _swap_tensors(self, call: Call) -> Callable[[], None] | None:
        return super()._prepare_transfer(call)

    def _current_stream(self) -> Any:
        return self._streams.current_stream(self.context.device)

    @contextmanager
    def _completing_on(self, stream: Any) -> Iterator[None]:
        # The device first: a new thread starts on GPU 0, and must not leave a context there.
        with torch.cuda.device(self._gpu), self._streams.stream(stream):
            yield
            done = self._streams.Event()
            done.record(stream)
            done.synchronize()


class IpcTransport(_StreamOrdered):
    """The data stays on the GPU, in buffers that the ranks open from each other."""

    def __init__(
        self, context: TransportContext, control: _native.ControlBlock, memory: _native.GpuMemory
    ) -> None:
        super().__init__(
            context, lambda transfer_stream: _native.Group(control, memory, transfer_stream)
        )

    def check(self, call: Call, batched: bool, capturing: bool) -> None:
        super().check(call, batched, capturing)
        call.check_device(self.context.device)

    def _stream(self) -> int:
        return _handle(self._current_stream())


class StagedTransport(_StreamOrdered):
    """The data goes through the host, where the kernels or CUDA IPC are not to be had."""

    def __init__(self, context: TransportContext, control: _native.ControlBlock, note: str) -> None:
        super().__init__(context, lambda _: _native.Group(control), note)

    def run(self, call: Call) -> None:
        write_back = self._swap_tensors(call)
        self.execute(call)
        write_back()

    def _swap_tensors(self, call: Call) -> Callable[[], None]:
        return call.move_to_host()


def _handle(stream: Any) -> int:
    return getattr(stream, "cuda_stream", 0)
