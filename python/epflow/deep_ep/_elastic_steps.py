"""DeepEP V2's dispatch and combine: the by-token or the packed layout, summed unweighted.

These calls run on the current stream. They go straight to the extension, since DeepEP's calls are
outside autograd and their host time counts.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._allocator import allocator_for
from .._checks import require_dimensions, require_size
from .._core import Call
from ..errors import ArgumentError, CapacityError
from ..handle import BY_TOKEN, HIGH_THROUGHPUT, LOW_LATENCY, PACKED
from ._elastic_handle import EPHandle, Plan, most_expanded_rows
from ._high_throughput import (
    Rows,
    allocate_rows,
    row_bytes,
    split_bias,
    split_rows,
)
from ._runtime import Runtime, is_capturing

Received: TypeAlias = tuple[Rows, Tensor | None, Tensor | None, EPHandle]

_NO_PADDING = "do_zero_padding is set; it needs do_expand"


def require_handle(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle) or not hasattr(handle, "_plan"):
        raise TypeError(
            f"handle is of type {type(handle).__name__}; it must be an EPHandle that dispatch "
            "returned"
        )
    return handle


def _allocate_choices(ids: Tensor, weighted: bool, rows: int, expanded: bool) -> dict[str, Tensor]:
    """The receipt's fields for the received ids and weights."""
    allocate, topk = allocator_for(ids), ids.shape[1]
    if expanded:
        return {"row_weights": allocate((rows,), (1,), torch.float32)} if weighted else {}
    fields = {"row_ids": allocate((rows, topk), (topk, 1), ids.dtype)}
    if weighted:
        fields["row_weights"] = allocate((rows, topk), (topk, 1), torch.float32)
    return fields


def _refuse(plan: Plan, call: Call) -> None:
    plan.group._core.refuse(call, plan.regime)


class Steps:
    def __init__(
        self, runtime: Runtime, max_tokens: int, hidden: int, sms: int, partial_sums: bool
    ) -> None:
        self._runtime = runtime
        self._max_tokens, self._hidden, self._sms = max_tokens, hidden, sms
        self._partial_sums = partial_sums
        self._low_latency_tokens = runtime.settings.low_latency_tokens
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._latest: Plan | None = None

    def _plan(
        self, x: Tensor, scales: Tensor | None, experts: int, topk: int, fixed_tokens: int | None,
        alignment: int, sms: int, expanded: bool, regime: int,
    ) -> Plan:  # fmt: skip
        """Collective if no group fits. `fixed_tokens` is M, or None with host sync."""
        runtime, device = self._runtime, x.device
        invariant = expanded and not self._partial_sums
        # Combine's rows may be bf16, and as wide as the constructor was told.
        room = max(row_bytes(x, scales, 2 if regime == LOW_LATENCY else 4), 2 * self._hidden)
        most_tokens = 0
        if regime == LOW_LATENCY:
            assert fixed_tokens is not None
            # One group serves every M that this buffer's calls are expected to pass.
            limit = self._low_latency_tokens[expanded]
            most_tokens = min(max(self._max_tokens, fixed_tokens, 1), limit)
        group = runtime.group_for(device, experts, topk, room, most_tokens, invariant)
        layout = PACKED if expanded else BY_TOKEN
        sms = 0 if regime == LOW_LATENCY else sms or self._sms
        capacity, memory_bytes = None, 0
        if fixed_tokens is not None:
            capacity = runtime.ranks * fixed_tokens
            if expanded:
                capacity = most_expanded_rows(group, fixed_tokens, topk, alignment)
            largest = (regime, layout, fixed_tokens, topk, alignment, capacity, 0, 0)
            memory_bytes = _native.handle_bytes(group._native, largest, None)
        return Plan(
            group, runtime.streams(device), regime, layout, alignment, sms, capacity, memory_bytes,
            invariant,
        )  # fmt: skip

    def route(
        self, rows: Rows, ids: Any, weights: Tensor | None, totals: Tensor | None, experts: Any,
        max_tokens: Any, alignment: Any, sms: int, copies_ids: bool, exact: bool, expanded: bool,
        zero_padding: bool, column_major: bool,
    ) -> Received:  # fmt: skip
        """A dispatch without a handle."""
        regime = HIGH_THROUGHPUT
        try:
            if type(max_tokens) is not int or max_tokens < 0:
                given = self._max_tokens if max_tokens is None else max_tokens
                max_tokens = require_size("num_max_tokens_per_rank", given, 0)
            # All ranks must choose alike, so neither their own T nor a capture has a say.
            if not exact and 0 < max_tokens <= self._low_latency_tokens[expanded]:
                regime = LOW_LATENCY
            x, scales = split_rows(rows)
            tokens, topk = require_dimensions("topk_idx", ids, 2, "[tokens, k]").shape
            fixed_tokens = None if exact else max_tokens
            key = (
                x.device, x.dtype, x.shape[1], None if scales is None else scales.shape[1],
                experts, topk, fixed_tokens, alignment, sms, expanded,
            )  # fmt: skip
            plan = self._plans.get(key)
            if plan is None:
                experts = require_size("num_experts", experts, 1)
                alignment = require_size(
                    "expert_alignment", 1 if alignment is None else alignment, 1
                )
                sms = require_size("num_sms", sms, 0)
        except Exception:
            self._runtime.refuse("measure" if exact else "dispatch", regime)
            raise
        if plan is None:
            plan = self._plans[key] = self._plan(
                x, scales, experts, topk, fixed_tokens, alignment, sms, expanded, regime
            )
        self._latest = plan

        group, _, _, layout, alignment, sms, capacity, memory_bytes, _ = plan
        native, local = group._native, group.local_experts
        try:
            if tokens > max_tokens:
                raise ArgumentError(
                    f"topk_idx has {tokens} tokens; num_max_tokens_per_rank allows {max_tokens}"
                )
            if zero_padding and not expanded:
                raise ArgumentError(_NO_PADDING)
            if ids.dtype is torch.bool:
                raise TypeError("topk_idx has dtype torch.bool; it must be int32 or int64")
        except Exception:
            _refuse(plan, "measure" if exact else "dispatch")
            raise

        packed = b""
        if capacity is None:
            unsized = (regime, layout, tokens, topk, alignment, 0, sms, 0)
            capacity, packed = _native.measure(native, unsized, None, ids=ids)
        shape = (regime, layout, tokens, topk, alignment, capacity, sms, 0)
        handle = EPHandle()
        try:
            allocate = allocator_for(x)
            memory_bytes = memory_bytes or _native.handle_bytes(native, shape, None)
            memory = allocate((memory_bytes,), (1,), torch.uint8)
            out, out_scales = allocate_rows(x, scales, capacity, column_major)
            receipt = _allocate_choices(ids, weights is not None, capacity, expanded)
            true_counts = receipt["expert_counts"] = allocate((local,), (1,), torch.int32)
            offsets = receipt["expert_offsets"] = allocate((local + 1,), (1,), torch.int32)
            sources = receipt["source_offsets"] = allocate((group.ranks + 1,), (1,), torch.int32)
            # The handle's memory holds the ids too, so a copy is made only once it is read. One
            # that a graph must refresh cannot wait for that.
            if not copies_ids:
                handle.topk_idx = ids
            elif is_capturing():
                handle.topk_idx = ids.clone()
        except Exception:
            _refuse(plan, "dispatch")
            raise
        try:
            _native.dispatch(
                native, shape, memory, ids=ids, weights=weights, receipt=receipt, totals=totals,
                x=x, scales=scales, out=out, out_scales=out_scales, quantization=0, wait=True,
            )  # fmt: skip
        except CapacityError:
            # In low latency only this rank has failed, and its peers go on to their combine.
            if regime == LOW_LATENCY:
                self._refuse_combine(plan, False)
            raise

        out_ids = receipt.get("row_ids")
        if exact and out_ids is not None:
            handle._received_ids = out_ids.clone()
        handle._plan, handle._shape, handle._memory = plan, shape, memory
        handle._source_offsets, handle._expert_offsets = sources, offsets
        handle._id_dtype = ids.dtype
        handle.do_expand, handle.num_experts = expanded, group.experts
        handle.expert_alignment, handle.num_max_tokens_per_rank = alignment, max_tokens
        handle.num_sms = sms or self._sms
        handle._packed_counts = packed
        handle.num_unaligned_recv_tokens_per_expert = true_counts
        received = out if out_scales is None else (out, out_scales)
        return received, out_ids, receipt.get("row_weights"), handle

    def repeat(
        self, rows: Rows, handle: Any, ids: Any, weights: Tensor | None, experts: Any,
        max_tokens: Any, alignment: Any, exact: Any, expanded: bool, zero_padding: bool,
        column_major: bool,
    ) -> Received:  # fmt: skip
        """A dispatch that follows a handle."""
        plan, routes = self._latest, weights is not None
        try:
            plan = require_handle(handle)._plan
            shape, memory, kept_ids = handle._shape, handle._memory, handle._received_ids
            # Only a routing brings weights and ids. The same ids give the same rows again.
            routes = routes or (kept_ids is None and not handle.do_expand)
            if ids is not None:
                raise ArgumentError("topk_idx is set; with a handle it must be None")
            if exact:
                raise ArgumentError("do_cpu_sync is set; a handle already fixes the sizes")
            for name, given in (
                ("num_experts", experts),
                ("num_max_tokens_per_rank", max_tokens),
                ("expert_alignment", alignment),
                ("do_expand", expanded),
            ):
                if given is not None and given != (own := getattr(handle, name)):
                    raise ArgumentError(f"{name} is {given!r}, but the handle's is {own}")
            if zero_padding and not expanded:
                raise ArgumentError(_NO_PADDING)
            x, scales = split_rows(rows)
            out, out_scales = allocate_rows(x, scales, shape[5], column_major)
            receipt = None
            if routes:
                ids, memory = handle.topk_idx, torch.empty_like(memory)
                receipt = _allocate_choices(ids, weights is not None, shape[5], expanded)
        except Exception:
            if plan is not None:
                _refuse(plan, "dispatch" if routes else "cached_dispatch")
            raise
        _native.dispatch(
            plan.group._native, shape, memory, ids=ids, weights=weights, receipt=receipt,
            x=x, scales=scales, out=out, out_scales=out_scales, quantization=0, wait=True,
        )  # fmt: skip
        received = out if out_scales is None else (out, out_scales)
        if receipt is None:
            return received, None if kept_ids is None else kept_ids.clone(), None, handle
        return received, receipt.get("row_ids"), receipt.get("row_weights"), handle

    def _refuse_combine(self, plan: Plan, with_weights: bool) -> None:
        """On the CPU the peers' call ends at its first step. On CUDA they learn later."""
        _refuse(plan, "combine")
        if with_weights and plan.group.device.type == "cuda":
            _refuse(plan, "combine")

    def combine(
        self, x: Tensor, handle: Any, weights: Tensor | None, bias: Any
    ) -> tuple[Tensor, Tensor | None]:
        plan, out_weights = self._latest, None
        try:
            plan = require_handle(handle)._plan
            shape, memory = handle._shape, handle._memory
            _, _, tokens, topk, _, capacity, _, _ = shape
            rows, hidden = require_dimensions("x", x, 2, "[rows, hidden]").shape
            if rows > capacity and handle.do_expand:
                x = x[:capacity]
            first, second = split_bias(bias)
            allocate = allocator_for(x)
            if weights is not None:
                out_weights = allocate((tokens, topk), (topk, 1), torch.float32)
                wanted = (capacity,) if handle.do_expand else (capacity, topk)
                require_dimensions("topk_weights", weights, len(wanted), str(list(wanted)))
                if len(weights) > capacity and handle.do_expand:
                    weights = weights[:capacity]
            out = allocate((tokens, hidden), (hidden, 1), x.dtype)
        except Exception:
            if plan is not None:
                self._refuse_combine(plan, weights is not None)
            raise

        native, steps_on = plan.group._native, plan.group.device.type == "cuda"
        try:
            _native.combine(
                native, shape, memory, rows=x, weighted=False, invariant=plan.invariant,
                first_addend=first, second_addend=second, topk_order=True, out=out, wait=True,
            )  # fmt: skip
            steps_on = True
        finally:
            # On CUDA the peers learn late of a failure, so they make this step whatever happened.
            if out_weights is not None and steps_on:
                _native.return_weights(native, shape, memory, row_weights=weights, out=out_weights)
        return out, out_weights
