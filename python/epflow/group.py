"""Dispatch and combine: rows to their experts' ranks, and results back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native, _ops  # noqa: F401 (importing _ops defines the operators)
from ._checks import TAG_LIMIT, require_device, require_dimensions, require_size, require_tag
from ._core import Storage
from ._member import Member
from .errors import ArgumentError, CapacityError
from .handle import (
    EXACT,
    HIGH_THROUGHPUT,
    LAYOUTS,
    LOW_LATENCY,
    PACKED,
    PADDED,
    QUANTIZATIONS,
    Handle,
    Layout,
    Quantization,
    Shape,
    Sizes,
)

_EAGER_STORAGE = (Storage(True, False, False), Storage(True, False, True))


def _needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def _widen(weights: Tensor | None) -> Tensor | None:
    narrow = getattr(weights, "dtype", None) in (torch.bfloat16, torch.float16)
    return weights.float() if weights is not None and narrow else weights


def _list_weights(ids: Tensor | None, weights: Tensor | None, topk: int) -> Tensor | None:
    """Gives the weights as [T, K], the form in which their gradient comes."""
    if ids is None or weights is None or ids.dtype is not torch.bool:
        return weights
    if require_dimensions("weights", weights, 2, "[tokens, experts]").shape != ids.shape:
        raise ArgumentError(
            f"weights has shape {list(weights.shape)}; it must be the map's, {list(ids.shape)}"
        )
    if not _needs_grad(weights):
        return None
    # What was not chosen, or is dropped as a choice too many, lands in a spare column.
    columns = (ids.cumsum(1) - 1).where(ids, topk).clamp(max=topk)
    return weights.new_zeros(ids.shape[0], topk + 1).scatter(1, columns, weights)[:, :topk]


def _require_handle(handle: Handle) -> Shape:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle is of type {type(handle).__name__}; it must be an epflow.Handle")
    return handle._shape


def _field_names(receipt: Sequence[str]) -> list[str]:
    if isinstance(receipt, str):
        raise TypeError(f"receipt is {receipt!r}; it must be a list of names")
    always = ("expert_counts", "expert_offsets")
    return [name for name in dict.fromkeys(receipt) if name not in always]


class Group(Member):
    """One rank's share of an expert-parallel exchange.

    The calls of a step are collective: all ranks make the same calls in the same order, with the
    same regime, layout, K, dtype, hidden size and tag. Each rank has its own number of tokens, zero
    included. If one rank's arguments are refused, the others raise `errors.PeerError`. On CUDA the
    calls run on the current stream, and their kernels' errors are raised by `check` or at the end
    of a later combine. One thread at a time uses a group.

    Attributes:
        rank, ranks, node, nodes: This rank's place.
        transport: The one in use between nodes.
        first_expert, local_experts: The first id that this rank holds, and how many: L.
        total_window_bytes, arena_bytes: The memory that this rank holds.
    """

    def _shape(
        self, ids: Tensor | None, low_latency: bool, layout: str, capacity: int | None,
        alignment: int, sms: int, tag: int,
    ) -> Shape:  # fmt: skip
        if self._server is not None:  # every step begins here
            self._server.pause()
        ids = require_dimensions("ids", ids, 2, "[tokens, k]")
        tokens, topk = ids.shape
        if ids.dtype is torch.bool:
            if topk != (columns := self.experts + self.identity_experts):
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
        code = LAYOUTS[layout]
        if capacity is not None:
            capacity = require_size("capacity", capacity, 0)
        elif not low_latency:
            capacity = EXACT
        elif code == PACKED:
            local = self.local_experts
            capacity = self.ranks * self.max_tokens * min(topk, local) + (alignment - 1) * local
        else:
            capacity = self.ranks * self.max_tokens
        regime = LOW_LATENCY if low_latency else HIGH_THROUGHPUT
        return Shape(regime, code, tokens, topk, alignment, capacity, sms, tag)

    def _regime_of(self, handle: object) -> int:
        """The regime of a call that is being refused, as well as it can be told."""
        if isinstance(handle, Handle):
            return handle._shape.regime
        return LOW_LATENCY if self.max_tokens else HIGH_THROUGHPUT

    def _refuse_dispatch(self, handle: object, low_latency: bool, sized: bool) -> None:
        if handle is not None:
            self._core.refuse_dispatch(self._regime_of(handle), routes=False)
        elif low_latency or sized:
            self._core.refuse_dispatch(LOW_LATENCY if low_latency else HIGH_THROUGHPUT, routes=True)
        else:
            self._core.refuse_measure(HIGH_THROUGHPUT)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        handle: Handle | None = None,
        low_latency: bool = False,
        layout: Layout = "packed",
        capacity: int | None = None,
        alignment: int = 1,
        quantize: Quantization | None = None,
        scales: Tensor | None = None,
        column_major_scales: bool = False,
        receipt: Sequence[str] = (),
        statistics: Tensor | None = None,
        totals: Tensor | None = None,
        sms: int = 0,
        record: bool = False,
        out: Tensor | None = None,
        wait: bool = True,
        tag: int = 0,
    ) -> tuple[Tensor, Handle]:
        """Sends each token's row to its experts, and returns `(rows, handle)`.

        Within an expert, rows stand in the order (source rank, token, k). Rows past the counts are
        uninitialised, or zero when autograd records the call.

        Args:
            x: [T, H], of float32, float16, bfloat16 or any one-byte type.
            ids: [T, K], of int32 or int64. -1 chooses nothing. Or a dense map: [T, E] of bool,
                with further columns for identity experts. K is then the group's `topk`, and a
                token's choices stand in the order of their ids.
            weights: In the shape of `ids`, which combine applies. None: all 1.
            handle: In place of `ids`, a routing to follow again, with its regime, layout and tag.
            low_latency: Rows leave at once, without an exchange of counts. For decoding.
            layout: "packed" is [capacity, H], expert after expert; "padded" is [L, capacity, H];
                "by_token" is [capacity, H], one row for each token that chose a local expert.
            capacity: None, in high throughput, waits on the host for the exact size, and all ranks
                must then pass None. In low latency it gives room for any routing without repeats.
                If more rows come in low latency, this rank raises `errors.CapacityError`, and its
                peers raise `errors.PeerError` in their combine.
            alignment: Packed experts begin at multiples of it, with zero rows between them.
            quantize: Sends float8_e4m3fn, with `handle.scales` for blocks of 128 channels.
            scales: [T, S], which travel with the rows of `x` and arrive as `handle.scales`.
            column_major_scales: Gives `handle.scales` the strides that FP8 matrix products want.
            receipt: More fields of epf_receipt for `handle.receipt`, such as "row_weights".
            statistics: int32 [n], gathered from all ranks into the receipt's "statistics".
            totals: int32 [L], to which the experts' counts are added.
            sms: The most SMs that calls with this handle hold. 0: the group's.
            record: Autograd records the step even if no input needs a gradient on this rank. The
                backward pass is collective, so pass it when ranks may differ in that.
            out: Where to put the rows. Its size sets the capacity.
            wait: False, in low latency, only sends; `receive(handle)` then completes the results.
            tag: From 0 to 2**63 - 1: tells this step from others of its shape, such as other
                layers'. The handle carries it to combine and the backward pass, and ranks whose
                tags differ in a call raise `errors.MismatchError`. torch.compile takes a module's
                int for a constant, and would compile each layer anew. So let a module hold its tag
                as `torch.fx.experimental.sym_node.DynamicInt(tag)`, an int that stays symbolic.
        """
        measures = handle is None and capacity is None and out is None and not low_latency
        try:
            require_dimensions("x", x, 2, "[tokens, hidden]")
            if scales is not None:
                require_dimensions("scales", scales, 2, "[tokens, scales]")
            if quantize not in QUANTIZATIONS:
                raise ArgumentError(
                    f"quantize is {quantize!r}; it must be one of {[*QUANTIZATIONS]}"
                )
            quantization = QUANTIZATIONS[quantize]
            fields = _field_names(receipt) if receipt else []
            if handle is None:
                if out is not None and capacity is None:
                    dims = 3 if layout == "padded" else 2
                    capacity = require_dimensions("out", out, dims, f"{dims}-dimensional").shape[-2]
                shape = self._shape(ids, low_latency, layout, capacity, alignment, sms, tag)
                weights = _widen(weights)
                listed = _list_weights(ids, weights, shape.topk)
                memory, link, exact = None, None, measures and shape.layout != PADDED
            else:
                shape = _require_handle(handle)
                if fields or any(given is not None for given in (ids, weights, statistics, totals)):
                    raise ArgumentError(
                        "with handle, leave out ids, weights, receipt, statistics and totals"
                    )
                if require_tag(tag) not in (0, shape.tag):
                    raise ArgumentError(f"tag is {tag}, but the handle's is {shape.tag}")
                memory, link, exact, listed = handle._memory, handle._link, handle._exact, None
            if record:
                link = self._anchor if link is None else link
            learns = _needs_grad(x, weights, link)
            bare = out is not None or totals is not None or not wait
            if learns and (bare or quantization or x.element_size() == 1):
                raise ArgumentError(
                    "autograd cannot record a dispatch with out, totals, wait=False, quantize or "
                    "one-byte rows; call it under torch.no_grad()"
                )
            compiles = is_compiling()
            as_operator = learns or (compiles and not bare)
            if as_operator:
                require_device(
                    self.device, x=x, ids=ids, weights=weights, scales=scales, statistics=statistics
                )
        except Exception:
            self._refuse_dispatch(handle, low_latency, sized=not measures)
            raise

        found = None
        if as_operator:
            flags = [not compiles, learns and not exact, bool(column_major_scales)]
            dense = None if weights is None or listed is weights else weights.detach()
            rows, link, *rest = torch.ops.epflow.dispatch(
                x, listed, link, ids, memory, scales, statistics, self._core.key, list(shape),
                " ".join(fields), quantization, self.invariant, flags, dense,
            )  # fmt: skip
            out_scales = None
            if quantization or scales is not None:
                out_scales, *rest = rest
            if handle is None:
                shape, memory = shape.with_capacity(rows.shape[-2]), rest[0]
                names = ("expert_counts", "expert_offsets", *fields)
                found = dict(zip(names, rest[1:], strict=True))
        else:
            if measures and ids is not None:
                shape = shape.with_capacity(self._core.measure(ids, shape)[0])
            storage = _EAGER_STORAGE[bool(column_major_scales)]
            rows, out_scales, memory, found, kept = self._core.dispatch(
                shape, memory, x, scales, ids, weights, statistics, fields, quantization, storage,
                out, totals, wait,
            )  # fmt: skip
            if not wait:
                inputs = (x, scales, ids, weights, statistics, totals, kept)
                self._open[memory.data_ptr()] = False, (inputs, rows, out_scales, memory, found)
        if handle is not None:
            found, listed = handle.receipt, handle._weights
        assert memory is not None and found is not None
        return rows, Handle(shape, memory, found, listed, exact, out_scales, link)

    def combine(
        self,
        rows: Tensor,
        handle: Handle,
        *,
        weights: Tensor | None = None,
        weighted: bool = True,
        invariant: bool | None = None,
        identity: Tensor | None = None,
        addends: Sequence[Tensor] = (),
        out: Tensor | None = None,
        wait: bool = True,
    ) -> Tensor:
        """Brings the experts' rows home, and returns each token's weighted sum, [T, H].

        Args:
            rows: The experts' results in the handle's layout, of float32, float16 or bfloat16.
            handle: From `dispatch` or `prepare`.
            weights: [T, K], in place of the routing's. Only in invariant mode.
            weighted: False sums the rows as they are.
            invariant: Sends each choice's row home, to be summed in k order. None: as the group.
            identity: [T, H], what identity experts give.
            addends: Up to two [T, H], added before rounding; a shared expert's output, say.
            out: Where to put the result.
            wait: False, in low latency, only sends; `receive(handle)` then completes the result.
        """
        if getattr(handle, "_combine_refused", False):
            handle._combine_refused = False
            raise ArgumentError("the handle holds no routing, as its dispatch lacked capacity")
        try:
            shape = _require_handle(handle)
            if shape.layout == PADDED:
                require_dimensions("rows", rows, 3, "[local experts, capacity, hidden]")
            else:
                require_dimensions("rows", rows, 2, "[capacity, hidden]")
            if isinstance(addends, Tensor) or len(addends) > 2:
                raise ArgumentError("addends must be a list of at most two tensors")
            first, second = (*addends, None, None)[:2]
            invariant = self.invariant if invariant is None else bool(invariant)
            given = weights is not None
            weights = _widen(weights) if given else handle._weights
            link, memory = handle._link, handle._memory
            learns = _needs_grad(rows, weights, link, identity, first, second)
            bare = out is not None or not wait
            if learns and bare:
                raise ArgumentError(
                    "autograd cannot record a combine with out or wait=False; call it under "
                    "torch.no_grad()"
                )
            compiles = is_compiling()
            as_operator = learns or (compiles and not bare)
            if as_operator:
                require_device(self.device, rows=rows, weights=weights, identity=identity)
                require_device(self.device, **{"addends[0]": first, "addends[1]": second})
        except Exception:
            self._core.refuse_combine(self._regime_of(handle))
            raise

        if as_operator:
            result: Tensor = torch.ops.epflow.combine(
                rows, weights, link, identity, first, second, memory, self._core.key, list(shape),
                given, bool(weighted), invariant, [not compiles, not handle._exact, False],
            )  # fmt: skip
            return result
        out, kept = self._core.combine(
            shape, memory, rows, weights if given else None, identity, bool(weighted), invariant,
            first, second, out, wait,
        )  # fmt: skip
        if not wait:
            inputs = (rows, weights, identity, first, second, kept)
            self._open[memory.data_ptr()] = True, (inputs, out, memory)
        return out

    def receive(self, handle: Handle) -> None:
        """Ends the handle's call that was made with `wait=False`. Two such calls may be open."""
        shape = _require_handle(handle)
        address = handle._memory.data_ptr()
        if address not in self._open:
            raise ArgumentError("handle has no open call; receive follows one with wait=False")
        combines, _arrays = self._open.pop(address)
        try:
            _native.receive(self._native, shape, handle._memory, combines)
        except CapacityError:
            # Beside another open call, the peers' next one need not be this handle's combine.
            if not combines and not self._open:
                self._core.end_overflowed_step("combine", shape.regime)
                handle._combine_refused = True
            raise

    def measure(
        self,
        ids: Tensor,
        *,
        low_latency: bool = False,
        layout: Layout = "packed",
        alignment: int = 1,
        sms: int = 0,
        tag: int = 0,
    ) -> Sizes:
        """Waits on the host for the capacity that a routing needs here, and the experts' counts."""
        try:
            shape = self._shape(ids, low_latency, layout, 0, alignment, sms, tag)
        except Exception:
            self._core.refuse_measure(LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
            raise
        capacity, counts = self._core.measure(ids, shape)
        return Sizes(capacity, memoryview(counts).cast("i").tolist())

    def prepare(
        self,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        low_latency: bool = False,
        layout: Layout = "packed",
        capacity: int | None = None,
        alignment: int = 1,
        receipt: Sequence[str] = (),
        statistics: Tensor | None = None,
        totals: Tensor | None = None,
        sms: int = 0,
        tag: int = 0,
    ) -> Handle:
        """Exchanges a routing without its rows. The arguments are `dispatch`'s."""
        measures = capacity is None and not low_latency
        if measures:
            capacity = self.measure(ids, layout=layout, alignment=alignment, sms=sms, tag=tag)[0]
        try:
            shape = self._shape(ids, low_latency, layout, capacity, alignment, sms, tag)
            weights = _widen(weights)
            listed = _list_weights(ids, weights, shape.topk)
            fields = _field_names(receipt)
            if "row_weights" in fields and _needs_grad(weights):
                raise ArgumentError("row_weights are differentiable only if dispatch returns them")
            memory, found = self._core.allocate_routing(ids, shape, fields, statistics)
        except Exception:
            self._core.refuse_prepare(LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
            raise
        try:
            _native.prepare(self._native, shape, memory, ids, weights, statistics, found, totals)
        except CapacityError:
            self._core.end_overflowed_step("follow", shape.regime)
            raise
        return Handle(shape, memory, found, listed, measures and shape.layout != PADDED)

    def return_weights(self, row_weights: Tensor, handle: Handle) -> Tensor:
        """Carries a float32 for each choice home, from the shape of "row_weights" to [T, K]."""
        try:
            shape = _require_handle(handle)
            out = handle._memory.new_empty(shape.tokens, shape.topk, dtype=torch.float32)
        except Exception:
            self._core.refuse_combine(self._regime_of(handle))
            raise
        _native.return_weights(self._native, shape, handle._memory, row_weights, out)
        return out
