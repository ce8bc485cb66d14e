"""Lets ranks make different passes: each serves its experts whenever it has no tokens of its own.

A pass here is one exchange for every layer, in order, on all ranks. It begins with a routing in
which the ranks tell their token counts. Decoding passes are small enough for low latency, so that
routing is their only host wait. A rank passes no tokens to a layer that its model skips.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import allow_mixed_tensors, is_fsdp_managed
from ..errors import Error
from .exchange import Exchange, autocast_dtype, exchange_of
from .patching import replaced

# What a rank tells. A masked rank's statistics read as 0, so it counts as finished.
_FINISHED, _PAUSING, _WAITING, _BUSY = 0, 1, 2, 3  # the last plus its tokens
_STATE_BITS = 28
_DTYPES = (None, torch.bfloat16, torch.float16)  # in the next two bits
_WEIGHTS_CHANGED = 1 << 30
# Above the tags of layers.
_COUNTS_TAG = 1 << 61

# How long the caller may stay away before the thread answers for it.
_GRACE_SECONDS = 0.01
# The thread's pause while no rank has a request, and so about what it adds to the next one.
_NAP_SECONDS = 0.002


class UnevenPasses:
    """One rank's part. The caller's thread and the serving thread alternate under `_lock`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._group = exchange, exchange.group
        self._lock = threading.RLock()
        # Under the lock: the pass under way, and an error that ends the serving until a reset.
        self._next_layer: int | None = None
        self._tokens = 0
        self._dtype: torch.dtype | None = None
        self._capacity: int | None = None
        self._serving = self._paused = False
        self._stepping: int | None = None  # the thread that is in `_steps`; others only read it
        self._failed_at: int | None = None
        self._unraised: Exception | None = None
        self._resets = self._group._resets
        # The caller writes these, and the thread reads them before it asks for the lock. They guard
        # no data, so a stale value only changes which thread gets the lock next.
        self._wanted, self._depth, self._left_at = False, 0, time.monotonic()
        self._weights_changed = True
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        group = self._group
        # FSDP gathers weights only in the model's own passes.
        if group.ranks == 1 or is_fsdp_managed(self._exchange.layers[0].experts):
            return
        stream = torch.cuda.current_stream(group.device) if group.device.type == "cuda" else None
        self._thread = threading.Thread(
            target=self._serve_while_away, args=(stream,), name="epflow-experts", daemon=True
        )
        group._core.server = self
        self._thread.start()

    def stop(self, interrupts: bool) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._group._core.server = None
            if interrupts:
                self.interrupt()
            self._thread.join()
            self._thread = None

    def interrupt(self) -> None:
        """Takes the thread out of the group's calls, for a reset."""
        self._wanted = True
        if not self._lock.acquire(blocking=False):
            self._group.abort()
            self._lock.acquire()
        self._failed_at, self._unraised, self._wanted = self._group._resets, None, False
        # A reset's own steps follow, and a mask's dead rank would never answer a pause.
        self._paused = True
        self._lock.release()

    def resume(self) -> None:
        self._paused, self._left_at = False, time.monotonic()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pause(self) -> None:
        """Before a step of the caller's own, all ranks' threads stop, until their next pass."""
        if self._stepping != threading.get_ident() and not self._paused:
            with self._as_caller():
                self._serve_until(None)
                while self._begin_pass(_PAUSING) > _PAUSING:
                    self._serve_until(None)
                self._paused = True

    @contextlib.contextmanager
    def _as_caller(self) -> Iterator[None]:
        """Takes the lock for the caller's steps, and raises any error of the thread's."""
        self._wanted = True
        try:
            with self._lock:
                self._follow_resets()
                unraised, self._unraised = self._unraised, None
                if unraised is not None:
                    raise unraised
                with self._steps():
                    yield
        finally:
            self._wanted, self._left_at = False, time.monotonic()

    @contextlib.contextmanager
    def _steps(self) -> Iterator[None]:
        before, self._stepping = self._stepping, threading.get_ident()
        try:
            yield
        except BaseException:
            self._next_layer, self._failed_at = None, self._group._resets
            raise
        finally:
            self._stepping = before

    def _follow_resets(self) -> None:
        if self._resets != self._group._resets:
            self._resets, self._next_layer = self._group._resets, None
            self._failed_at, self._unraised = None, None

    def _begin_pass(self, state: int) -> int:
        """Sets the pass's regime, and gives the highest state of any rank."""
        group, sharded = self._group, self._exchange.sharded
        word = state
        if state >= _BUSY:
            word |= _DTYPES.index(autocast_dtype(group.device)) << _STATE_BITS
            word |= _WEIGHTS_CHANGED * self._weights_changed
            self._weights_changed = False
        handle = group.prepare(
            self._no_choices(), low_latency=group.max_tokens > 0, capacity=0,
            receipt=["statistics"], tag=_COUNTS_TAG,
            statistics=torch.full((1,), word, dtype=torch.int32, device=group.device),
        )  # fmt: skip
        group.synchronize()
        words = handle.statistics.flatten().tolist()
        states: list[int] = [word % (1 << _STATE_BITS) for word in words]
        busy = [word for word, each in zip(words, states, strict=True) if each >= _BUSY]
        self._failed_at, self._paused = None, False
        if not busy:
            return max(states)
        counts = [each - _BUSY for each in states if each >= _BUSY]
        low_latency = group.max_tokens > 0 and max(counts) <= group.max_tokens
        self._capacity = sum(counts) * group.topk if low_latency else None
        dtypes = {_DTYPES[word >> _STATE_BITS & 3] for word in busy}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else None
        self._next_layer, self._tokens = 0, max(state - _BUSY, 0)
        replicas = None if sharded is None else sharded.replicas
        stale = any(word & _WEIGHTS_CHANGED for word in busy)
        if replicas is not None and (stale or replicas.kept_copies is None):
            replicas.kept_copies = {}
        return max(states)

    def _no_choices(self) -> Tensor:
        return torch.empty(0, self._group.topk, dtype=torch.int64, device=self._group.device)

    def _run(self, index: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = self._exchange.run(index, x, ids, weights, self._dtype, self._capacity)
        self._next_layer = index + 1 if index + 1 < len(self._exchange.layers) else None
        return output

    def _serve_until(self, end: int | None, inside: int | None = None) -> None:
        """Passes no tokens to the layers before `end`, or to all that are left of the pass.

        `inside` is the layer whose adapters the caller has entered already.
        """
        while (index := self._next_layer) is not None and index != end:
            layer, ids, dtype = self._exchange.layers[index], self._no_choices(), self._dtype
            x = ids.new_empty(0, layer.hidden, dtype=layer.dtype)
            # Through the adapters, which other ranks' tokens need too.
            module = layer.experts if index == inside else layer.outermost
            self._serving = True
            try:
                with torch.no_grad(), torch.autocast(ids.device.type, dtype, dtype is not None):
                    module(x, ids, ids.float())
            finally:
                self._serving = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, index: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._lock.acquire(blocking=False):
            try:
                if self._serving:
                    return self._run(index, x, ids, weights)
            finally:
                self._lock.release()
        with self._as_caller():
            if self._next_layer is None or index < self._next_layer or len(x) > self._tokens:
                self._serve_until(None, inside=index)
                self._begin_pass(_BUSY + len(x))
            self._serve_until(index)
            return self._run(index, x, ids, weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter_model(self) -> None:
        """Waits for the thread's pass, since the model's adapters cannot serve two threads."""
        self._wanted = True
        with self._lock:
            self._weights_changed |= self._depth == 0
            self._depth += 1
        self._wanted, self._left_at = False, time.monotonic()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave_model(self) -> None:
        self._depth, self._left_at = max(self._depth - 1, 0), time.monotonic()
        if self._depth == 0 and self._next_layer is not None:
            with self._as_caller():
                self._serve_until(None)

    def _is_away(self) -> bool:
        # Within a model's call, the caller is slow rather than without a request.
        grace = self._group._deadline.seconds / 4 if self._depth else _GRACE_SECONDS
        return not self._wanted and time.monotonic() - self._left_at > grace

    def _serve_while_away(self, stream: torch.cuda.Stream | None) -> None:
        if self._exchange.sharded is not None:
            allow_mixed_tensors()
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        pause = _GRACE_SECONDS
        while not self._stopped.wait(pause):
            pause = _GRACE_SECONDS
            if self._is_away():
                with self._lock:
                    self._follow_resets()
                    if self._is_away() and self._failed_at is None and not self._paused:
                        pause = 0 if self._serve_one_pass() else _NAP_SECONDS

    def _serve_one_pass(self) -> bool:
        try:
            with self._steps():
                self._serve_until(None)
                busy = self._begin_pass(_WAITING) >= _BUSY
                self._serve_until(None)
        except Exception as error:
            self._unraised = error
            return False
        return busy

    def finish(self) -> None:
        """Serves until all ranks have finished."""
        self.stop(interrupts=False)
        with self._as_caller():
            self._serve_until(None)
            while self._begin_pass(_FINISHED) != _FINISHED:
                self._serve_until(None)

    def has_failed(self) -> bool:
        return self._failed_at == self._group._resets


@contextlib.contextmanager
def uneven_ranks(model: nn.Module) -> Iterator[None]:
    """Lets each rank make its own number of forward passes, without gradients. Collective.

    While a rank does anything else inside, such as wait for a request, a thread serves its experts.
    On leaving, it serves them until all ranks have left. `generate` enters this by itself.
    """
    exchange = exchange_of(model)
    if exchange.schedule is not None or exchange.is_serving_alone:
        yield
        return
    # A single rank has no peer to tell its tokens. But a balancer's step needs every layer to run.
    if exchange.group.ranks == 1 and not exchange.balances:
        with replaced(exchange, "is_serving_alone", True), torch.no_grad():
            yield
        exchange.group.synchronize()
        return
    passes = exchange.schedule = UnevenPasses(exchange)
    try:
        passes.start()
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            # A failure outside the exchange, such as a bad prompt, need not take other ranks down.
            if not (passes.has_failed() or isinstance(error, Error)):
                passes.finish()
            raise
        passes.finish()
    finally:
        passes.stop(interrupts=True)
        exchange.schedule = None
        if exchange.sharded is not None and exchange.sharded.replicas is not None:
            exchange.sharded.replicas.kept_copies = None


def generate(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stands in for a model's `generate`."""
    with uneven_ranks(model):
        schedule = exchange_of(model).schedule
        if schedule is None:
            return type(model).generate(model, *arguments, **named)
        schedule.enter_model()
        try:
            return type(model).generate(model, *arguments, **named)
        finally:
            schedule.leave_model()
