"""The exchange's steps and their refusals, below autograd and torch.compile."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native, errors
from ._allocator import allocator_for
from ._arguments import (
    any_requires_grad,
    receipt_fields,
    require_handle,
    weights_by_choice,
    widen_weights,
)
from ._checks import TAG_LIMIT, require_dimensions, require_size, require_tag
from ._outputs import Outputs, Storage
from .errors import ArgumentError, CapacityError, Error
from .handle import EXACT, HIGH_THROUGHPUT, IN_PLACE, LAYOUTS, LOW_LATENCY, PADDED, Handle, Shape

# A cached dispatch follows a handle's routing, and a layer is a dispatch and a combine.
Call = Literal["measure", "prepare", "dispatch", "cached_dispatch", "combine", "layer"]

# The `sms` of a layer's dispatch, whose peers may be in epf_layer. It holds as many SMs as that
# call does, and like it uses up the combine's step even if it fails.
FOR_LAYER = -(1 << 40)
# After these only a reset brings the ranks back in step.
_STICKY = (errors.TimeoutError, errors.AbortedError, errors.MismatchError)

# For each kind of call, a function of the extension that takes the same steps.
_REFUSALS: dict[Call, Callable[..., object]] = {
    "measure": _native.measure,
    "prepare": functools.partial(_native.prepare, receipt={}),
    "dispatch": functools.partial(_native.dispatch, receipt={}),
    "cached_dispatch": _native.dispatch,
    "combine": _native.return_weights,
}


def dispatch_call(sms: object) -> Call:
    """What to refuse in place of a dispatch that routes and has a capacity."""
    return "layer" if type(sms) is int and sms == FOR_LAYER else "dispatch"


class Server(Protocol):
    """A thread that makes steps on a group while the caller makes none."""

    def pause(self) -> None:
        """Before a step of the caller's. Collective."""

    def interrupt(self) -> None:
        """Before a reset, mask, rejoin or close. Local."""

    def resume(self) -> None:
        """After a reset or mask."""


class Core(Outputs):
    """The extension's group and its steps, for `Group`, the operators and the DeepEP interface."""

    # Operators name their group by a string, which is all that a compiled graph can hold.
    by_key: ClassVar[weakref.WeakValueDictionary[str, "Core"]] = weakref.WeakValueDictionary()
    _serials = itertools.count()

    def __init__(
        self, native: "_native.Group", device: torch.device, *, ranks: int, nodes: int,
        experts: int, identity_experts: int, local_experts: int, topk: int, max_tokens: int,
        has_arena: bool, sms: int = 0, fp8_combine: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(native, device, ranks, nodes, local_experts, has_arena)
        self.topk, self.max_tokens = topk, max_tokens
        self._map_columns = experts + identity_experts
        self.fp8_combine = fp8_combine
        # epf_layer holds the experts to the group's `sms` too, which only ranks that share a GPU
        # have reason to want.
        self.limits_experts = sms > 0 and not _native.shares_gpu(native)
        self.server: Server | None = None
        # By the latest measure. No handle can carry them, since the operator gives only tensors.
        self.measured_counts = b""
        # Compiled graphs are cached on disk, so the key holds all that their shapes depend on.
        sizes = f"{ranks} {nodes} {local_experts} {experts} {max_tokens}"
        self.key = f"{next(self._serials)} {_native.version()} {sizes}"
        self.by_key[self.key] = self
        # Calls made with wait=False, by the address of their handle's memory: whether the call is a
        # combine, and the arrays that must live until its receive.
        self.open_calls: dict[int, tuple[bool, object]] = {}
        with torch.inference_mode(False):
            # An input that needs a gradient, for steps that autograd must record regardless.
            self.anchor = torch.zeros(0, dtype=torch.float32, device=device, requires_grad=True)

    def make_shape(
        self, ids: Tensor | None, *, low_latency: bool, layout: str, capacity: int | None,
        alignment: int, sms: int, tag: int,
    ) -> Shape:  # fmt: skip
        """Checks a routing's arguments. The capacity is `EXACT` if it is yet to be measured."""
        if self.server is not None:  # every routing begins here
            self.server.pause()
        ids = require_dimensions("ids", ids, 2, "[tokens, k]")
        tokens, topk = ids.shape
        if ids.dtype is torch.bool:
            if topk != (columns := self._map_columns):
                raise ArgumentError(
                    f"ids is a map of {topk} columns; it must have {columns}, one for each expert"
                )
            topk = self.topk
        if layout not in LAYOUTS:
            raise ArgumentError(f"layout is {layout!r}; it must be one of {list(LAYOUTS)}")
        if not 1 <= topk <= self.topk:
            raise ArgumentError(f"ids has {topk} columns; the group's topk allows 1 to {self.topk}")
        if low_latency and (self.max_tokens == 0 or tokens > self.max_tokens):
            raise ArgumentError(
                f"ids has {tokens} tokens; low latency needs a group whose max_tokens is positive "
                f"and no less, but it is {self.max_tokens}"
            )
        if alignment != 1:
            alignment = require_size("alignment", alignment, 1)
        if type(tag) is not int or not 0 <= tag < TAG_LIMIT:
            tag = require_tag(tag)
        if capacity is not None:
            capacity = require_size("capacity", capacity, 0)
        elif not low_latency:
            capacity = EXACT
        elif layout == "packed":
            local = self.local_experts
            capacity = self.ranks * self.max_tokens * min(topk, local) + (alignment - 1) * local
        else:
            capacity = self.ranks * self.max_tokens
        regime = LOW_LATENCY if low_latency else HIGH_THROUGHPUT
        return Shape(regime, LAYOUTS[layout], tokens, topk, alignment, capacity, sms, tag)

    # ---- refusals ----
    # A rank that cannot make a call must still use up its step, or its next call would be paired
    # with the peers' present one. The library does that for a handle with no choices.

    def regime_of(self, handle: object) -> int:
        """The regime of a call that is being refused, as well as it can be told."""
        if isinstance(handle, Handle):
            return handle._shape.regime
        return LOW_LATENCY if self.max_tokens else HIGH_THROUGHPUT

    def refuse_dispatch(
        self, handle: object, *, low_latency: bool, sized: bool, sms: int = 0
    ) -> None:
        """Refuses the first step of a `Group.dispatch`, which is `sized` if it has a capacity."""
        if handle is not None:
            self.refuse("cached_dispatch", self.regime_of(handle))
        elif low_latency or sized:
            self.refuse(dispatch_call(sms), LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
        else:
            self.refuse("measure", HIGH_THROUGHPUT)

    def refuse_combine(self, handle: object) -> None:
        self.refuse("combine", self.regime_of(handle))

    def refuse(self, call: Call, regime: int) -> None:
        if is_compiling():
            torch.ops.epflow.refuse(torch.empty(0, device=self.device), self.key, call, regime)
        else:
            self.refuse_now(call, regime)

    def refuse_now(self, call: Call, regime: int) -> None:
        steps: tuple[Call, ...] = ("dispatch", "combine") if call == "layer" else (call,)
        for step in steps:
            with contextlib.suppress(Error, TypeError):
                _REFUSALS[step](self.native, Shape(regime, PADDED, 0, 0, 0, 0, 0), None)

    def _end_overflowed_step(self, next_call: Call, regime: int) -> None:
        """In low latency only the rank that lacks room fails, and its peers go on to `next_call`.

        The exception takes this rank out of the step, so it refuses that call now.
        """
        if regime == LOW_LATENCY:
            self.refuse_now(next_call, regime)

    # ---- steps ----

    def measure(self, ids: Tensor, shape: Shape) -> tuple[int, bytes]:
        """Gives the capacity, and the local experts' counts as int32."""
        capacity, self.measured_counts = _native.measure(
            self.native, shape.with_capacity(0), None, ids=ids
        )
        return capacity, self.measured_counts

    def prepare(
        self, ids: Tensor, weights: Tensor | None, *, low_latency: bool, layout: str,
        capacity: int | None, alignment: int, sms: int, tag: int, receipt: Sequence[str],
        statistics: Tensor | None, totals: Tensor | None, measured: bool,
    ) -> Handle:  # fmt: skip
        try:
            shape = self.make_shape(
                ids, low_latency=low_latency, layout=layout, capacity=capacity,
                alignment=alignment, sms=sms, tag=tag,
            )  # fmt: skip
            weights = widen_weights(weights)
            topk_weights = weights_by_choice(ids, weights, shape.topk)
            fields = receipt_fields(receipt)
            if "row_weights" in fields and any_requires_grad(weights):
                raise ArgumentError("row_weights are differentiable only if dispatch returns them")
            memory, arrays = self.allocate_routing(ids, shape, fields, statistics)
        except Exception:
            self.refuse("prepare", LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
            raise
        try:
            _native.prepare(
                self.native, shape, memory, ids=ids, weights=weights, statistics=statistics,
                receipt=arrays, totals=totals,
            )  # fmt: skip
        except CapacityError:
            self._end_overflowed_step("cached_dispatch", shape.regime)
            raise
        exact = measured and shape.layout != PADDED
        return Handle(shape, memory, arrays, topk_weights=topk_weights, exact=exact)

    def dispatch(
        self, shape: Shape, memory: Tensor | None, x: Tensor, *, scales: Tensor | None,
        ids: Tensor | None, weights: Tensor | None, statistics: Tensor | None,
        fields: Sequence[str], quantization: int, storage: Storage,
        out: Tensor | None = None, totals: Tensor | None = None, wait: bool = True,
    ) -> tuple[Tensor, Tensor | None, Tensor, dict[str, Tensor] | None]:  # fmt: skip
        """Gives the received rows and scales, the handle's memory and the receipt.

        Without `ids` it is a cached dispatch, which reads `memory` and has no receipt. In place, it
        gives the slots for the rows, and no scales.
        """
        receipt = None
        try:
            if ids is not None:
                memory, receipt = self.allocate_routing(ids, shape, fields, statistics)
                if storage.zeroed and "row_weights" in receipt:
                    receipt["row_weights"].zero_()
            if shape.flags & IN_PLACE:
                out, out_scales = self.allocate_slots(x, shape) if out is None else out, None
            else:
                if out is None:
                    out = self.allocate_rows(x, shape, quantization, storage)
                out_scales = self.allocate_scales(x, scales, shape, quantization, storage)
        except Exception:
            self.refuse(
                "cached_dispatch" if ids is None else dispatch_call(shape.sms), shape.regime
            )
            raise
        assert memory is not None
        try:
            # It calls epf_dispatch, and gives the copies that it made of inputs with unfit strides.
            copies = _native.dispatch(
                self.native, shape, memory, ids=ids, weights=weights, statistics=statistics,
                receipt=receipt, totals=totals, x=x, scales=scales, out=out, out_scales=out_scales,
                quantization=quantization, wait=wait,
            )  # fmt: skip
        except Exception as error:
            if shape.sms == FOR_LAYER and not isinstance(error, _STICKY):
                self.refuse_now("combine", shape.regime)
            elif isinstance(error, CapacityError):
                self._end_overflowed_step("combine", shape.regime)
            raise
        if not wait:
            arrays = (x, scales, ids, weights, statistics, totals, out, out_scales, memory, receipt)
            self.open_calls[memory.data_ptr()] = False, (arrays, copies)
        return out, out_scales, memory, receipt

    def combine(
        self, shape: Shape, memory: Tensor, rows: Tensor, *, weights: Tensor | None,
        identity: Tensor | None, weighted: bool, invariant: bool, first_addend: Tensor | None,
        second_addend: Tensor | None, out: Tensor | None = None, wait: bool = True,
        fp8: bool = False, in_place: bool = False,
    ) -> Tensor:  # fmt: skip
        """Without `weights`, those in the handle's `memory` apply."""
        try:
            if out is None:
                hidden = rows.shape[-1]
                out = allocator_for(rows)((shape.tokens, hidden), (hidden, 1), rows.dtype)
        except Exception:
            self.refuse("combine", shape.regime)
            raise
        copies = _native.combine(
            self.native, shape, memory, rows=rows, weights=weights, identity=identity,
            weighted=weighted, invariant=invariant, first_addend=first_addend,
            second_addend=second_addend, fp8=fp8, in_place=in_place, out=out, wait=wait,
        )  # fmt: skip
        if not wait:
            arrays = (rows, weights, identity, first_addend, second_addend, out, memory)
            self.open_calls[memory.data_ptr()] = True, (arrays, copies)
        return out

    def return_weights(self, row_weights: Tensor, handle: Handle) -> Tensor:
        try:
            shape = require_handle(handle)
            out = handle._memory.new_empty(shape.tokens, shape.topk, dtype=torch.float32)
        except Exception:
            self.refuse_combine(handle)
            raise
        _native.return_weights(self.native, shape, handle._memory, row_weights=row_weights, out=out)
        return out

    def receive(self, handle: Handle) -> None:
        shape = require_handle(handle)
        address = handle._memory.data_ptr()
        if address not in self.open_calls:
            raise ArgumentError("handle has no open call; receive follows one with wait=False")
        is_combine, _arrays = self.open_calls.pop(address)
        try:
            _native.receive(self.native, shape, handle._memory, poll=is_combine)
        except CapacityError:
            # Beside another open call, the peers' next one need not be this handle's combine.
            if not is_combine and not self.open_calls:
                self._end_overflowed_step("combine", shape.regime)
                handle._combine_refused = True
            raise
