"""Which stream a call runs on, and its order among the buffer's other calls.

A synchronous call runs on the current stream, and an asynchronous one on the buffer's own. The
calls of a group must run in order, so a call on another stream than the last waits for that one.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from .._torch_private import current_stream_address
from .utils import EventHandle, EventOverlap

Result = TypeVar("Result")
# V1 passes events in an EventOverlap, and V2 passes them bare.
Previous: TypeAlias = EventOverlap | EventHandle | None


def wait_for(previous: Previous) -> bool:
    """Makes the current stream wait, and tells whether there was an event."""
    event = previous if isinstance(previous, EventHandle) else getattr(previous, "event", None)
    if event is not None:
        event.current_stream_wait()
    return event is not None


class Streams:
    """On the CPU a call has ended when it returns, and there is nothing to order."""

    def __init__(self) -> None:
        self.own: torch.cpu.Stream | torch.cuda.Stream = torch.cpu.Stream()

    def stay(self) -> None:
        """Begins a call on the current stream."""

    def fork(self, previous: Previous) -> None:
        """Makes the buffer's stream current, after `previous` or else the caller's stream."""

    def join(self) -> EventHandle:
        """Makes the caller's stream current again, and marks the work since `fork`."""
        return EventHandle()

    def run(
        self,
        previous: Previous,
        asynchronous: bool,
        call: Callable[..., Result],
        *arguments: object,
    ) -> tuple[Result, EventHandle | None]:
        """Makes the call after earlier ones and `previous`. If asynchronous, gives an event."""
        if not asynchronous:
            self.stay()
            if previous is not None:
                wait_for(previous)
            return call(*arguments), None
        self.fork(previous)
        try:
            result = call(*arguments)
        except BaseException:
            # The caller gets no event. Without this wait torch could reuse memory that the call's
            # kernels still need, and a graph capture would end in CUDA's error about unjoined work.
            self.join().current_stream_wait()
            raise
        return result, self.join()

    def drain(self) -> None:
        """Waits on the host for all earlier calls, those in graph replays included."""

    def share(self, inputs: Iterable[object], outputs: Iterable[object]) -> None:
        """After `join`: keeps torch from reusing memory that the other stream still needs."""


class CudaStreams(Streams):
    own: torch.cuda.Stream

    def __init__(self, device: torch.device) -> None:
        self.own = torch.cuda.Stream(device, priority=-1)
        self._device = device
        self._index = device.index
        self._by_address: dict[int, torch.cuda.Stream] = {}
        self._last = self._caller = self._current()
        self._fork_event = torch.Event(device)

    def _current(self) -> torch.cuda.Stream:
        address = current_stream_address(self._index)
        stream = self._by_address.get(address)
        if stream is None:
            stream = self._by_address[address] = torch.cuda.current_stream(self._device)
        return stream

    def _follow(self, stream: torch.cuda.Stream) -> None:
        """`stream` is current. Waits cannot cross a graph's border, so replays are not ordered."""
        with torch.cuda.stream(self._last):
            last_is_captured = torch.cuda.is_current_stream_capturing()
        if last_is_captured == torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self._last)
        self._last = stream

    def stay(self) -> None:
        stream = self._current()
        if stream is not self._last:
            self._follow(stream)

    def fork(self, previous: Previous) -> None:
        self._caller = self._current()
        torch.cuda.set_stream(self.own)
        try:
            if not wait_for(previous):
                self._fork_event.record(self._caller)
                self._fork_event.wait(self.own)
            if self._last is not self.own:
                self._follow(self.own)
        except BaseException:
            torch.cuda.set_stream(self._caller)
            raise

    def join(self) -> EventHandle:
        try:
            return EventHandle()
        finally:
            torch.cuda.set_stream(self._caller)

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def share(self, inputs: Iterable[object], outputs: Iterable[object]) -> None:
        for arrays, stream in ((inputs, self.own), (outputs, self._caller)):
            for array in arrays:
                if isinstance(array, Tensor):
                    array.record_stream(stream)
