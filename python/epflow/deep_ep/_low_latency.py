"""Dispatch and combine for decoding: the padded layout, and the invariant reduction.

DeepEP's weights arrive only at combine, and that reduction is the one that can take them there.
The calls go straight to the extension: they are outside autograd, and their host time counts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._allocator import allocator_for
from .._checks import require_dimensions, require_size
from .._hip import has_fnuz_fp8
from ..errors import ArgumentError, UnavailableError
from ..group import Group
from ..handle import LOW_LATENCY, PADDED, QUANTIZATIONS
from ._masks import Masks
from ._runtime import Runtime, is_capturing, require_returned
from ._streams import Streams
from .config import round_up
from .utils import EventOverlap

Hook: TypeAlias = Callable[[], None]

_FP8, _POW2, _UE8M0 = (QUANTIZATIONS[name] for name in ("fp8", "fp8_pow2", "fp8_ue8m0"))
_NO_FNUZ = (
    "the HIP back end lacks use_fp8 on this GPU, where a caller may take the rows for "
    "float8_e4m3fnuz and so halve them; pass use_fp8=False"
)
_BOTH_MODES = "async_finish and return_recv_hook are both set; a call takes one of them at most"
_NO_NVFP4 = "use_nvfp4 is set, but epflow cannot quantise to NVFP4; dispatch in BF16 or FP8"
_NO_OVERLAP = (
    "overlap is set, but epflow's combine cannot start on the signals of a running matrix product; "
    "turn single-batch overlap off"
)
# A group's rows are rounded up to this many bytes.
_ROW_ALIGNMENT = 128


class Plan(NamedTuple):
    """All that calls of the same shapes have in common, whatever their token counts."""

    group: Group
    streams: Streams
    experts: int  # local ones
    capacity: int
    memory_bytes: int
    row_bytes: int  # of the widest row that the group takes


class Handle(tuple[Tensor, Tensor, int, int, int]):
    """DeepEP's five items: rows' source tokens, sources' ranges, M, hidden and experts."""

    plan: Plan
    shape: tuple[int, ...]
    memory: Tensor
    dtype: torch.dtype
    staged: Tensor | None = None  # what a zero-copy combine reads


require_handle = functools.partial(require_returned, Handle, "low_latency_dispatch")


def staging_rows(handle: Handle) -> Tensor:
    if handle.staged is None:
        plan, hidden = handle.plan, handle[3]
        # DeepEP's pitch, where it keeps rows aligned.
        pitch = hidden + hidden // 64 if hidden % 512 == 0 else hidden
        rows = handle.memory.new_empty(plan.experts, plan.capacity, pitch, dtype=handle.dtype)
        handle.staged = rows[:, :, :hidden]
    return handle.staged


def _hook(handle: Handle, is_combine: bool, *kept: object) -> Hook:
    """`kept` holds the call's arrays, which must live until the receive half."""

    def receive() -> None:
        nonlocal kept
        plan = handle.plan
        plan.streams.stay()
        _native.receive(plan.group._native, handle.shape, handle.memory, poll=is_combine)
        kept = ()

    return receive


class LowLatency:
    def __init__(self, runtime: Runtime, masks: Masks | None) -> None:
        self._runtime, self._masks = runtime, masks
        self._plans: dict[tuple[torch.device, int, int, int, int], Plan] = {}

    def _plan(
        self, device: torch.device, experts: int, topk: int, row_bytes: int, max_tokens: int
    ) -> Plan:
        runtime = self._runtime
        group = runtime.group_for(device, experts, topk, row_bytes, max_tokens, invariant=True)
        if self._masks is not None:
            self._masks.learn_processes()
        capacity = runtime.ranks * max_tokens
        largest = (LOW_LATENCY, PADDED, max_tokens, topk, 1, capacity, 0, 0)
        memory_bytes = _native.handle_bytes(group._native, largest, None)
        room = round_up(group.hidden * group.dtype.itemsize, _ROW_ALIGNMENT)
        streams = runtime.streams(device)
        return Plan(group, streams, group.local_experts, capacity, memory_bytes, room)

    def _widen(self, narrow: Group, row_bytes: int) -> None:
        """Moves later dispatches to a group in which such a combine is one call. Collective."""
        if is_capturing() or self._runtime.masked_ranks():
            return
        for key, plan in self._plans.items():
            if plan.group is narrow:
                device, experts, topk, own_bytes, max_tokens = key
                widest = max(own_bytes, row_bytes)
                self._plans[key] = self._plan(device, experts, topk, widest, max_tokens)

    def dispatch(
        self, x: Tensor, ids: Tensor, max_tokens: int, experts: int, totals: Tensor | None,
        use_fp8: bool, round_scale: bool, use_ue8m0: bool, asynchronous: bool, halved: bool,
        use_nvfp4: bool,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook | None]:  # fmt: skip
        if self._masks is not None:
            self._masks.before_dispatch()
        try:
            hidden = require_dimensions("x", x, 2, "[tokens, hidden]").shape[1]
            tokens, topk = require_dimensions("topk_idx", ids, 2, "[tokens, k]").shape
            # Results may be bf16 or as wide as x.
            key = (x.device, experts, topk, hidden * max(x.itemsize, 2), max_tokens)
            plan = self._plans.get(key)
            if plan is None:
                require_size("num_max_dispatch_tokens_per_rank", max_tokens, 1)
                require_size("num_experts", experts, 1)
        except Exception:
            self._runtime.refuse("dispatch", LOW_LATENCY)
            raise
        if plan is None:
            plan = self._plans[key] = self._plan(*key)

        group, streams, local, capacity, memory_bytes, _ = plan
        try:
            if use_nvfp4:
                raise UnavailableError(_NO_NVFP4)
            if tokens > max_tokens:
                raise ArgumentError(
                    f"topk_idx has {tokens} tokens; num_max_dispatch_tokens_per_rank allows "
                    f"{max_tokens}"
                )
            if asynchronous and halved:
                raise ArgumentError(_BOTH_MODES)
            if use_fp8:
                if has_fnuz_fp8(x.device):
                    raise UnavailableError(_NO_FNUZ)
                if use_ue8m0 and not round_scale:
                    raise ArgumentError("use_ue8m0 is set; it needs round_scale")
                quantization = _UE8M0 if use_ue8m0 else _POW2 if round_scale else _FP8
                count = -(-hidden // (512 if use_ue8m0 else 128))
                out = x.new_empty(local, capacity, hidden, dtype=torch.float8_e4m3fn)
                scales = x.new_empty_strided(
                    (local, capacity, count),
                    (capacity * count, 1, capacity),
                    dtype=torch.int32 if use_ue8m0 else torch.float32,
                )
            else:
                quantization, out, scales = 0, x.new_empty(local, capacity, hidden), None
            allocate = allocator_for(x)
            memory = allocate((memory_bytes,), (1,), torch.uint8)
            counts = allocate((local,), (1,), torch.int32)
            sources = allocate((local, capacity), (capacity, 1), torch.int32)
            ranges = allocate((local, group.ranks), (group.ranks, 1), torch.int64)
        except Exception:
            streams.stay()
            group._core.refuse("dispatch", LOW_LATENCY)
            raise

        shape = (LOW_LATENCY, PADDED, tokens, topk, 1, capacity, 0, 0)
        handle = Handle((sources, ranges, max_tokens, hidden, experts))
        handle.plan, handle.shape, handle.memory, handle.dtype = plan, shape, memory, x.dtype
        # A (count, first row) pair of int32 is DeepEP's first row << 32 | count.
        pairs = ranges.view(torch.int32)
        receipt = {"expert_counts": counts, "row_tokens": sources, "source_ranges": pairs}
        rows = out if scales is None else (out, scales)

        def send() -> object:
            return _native.dispatch(
                group._native, shape, memory, ids=ids, receipt=receipt, totals=totals,
                x=x, out=out, out_scales=scales, quantization=quantization, wait=not halved,
            )  # fmt: skip

        if asynchronous:
            return rows, counts, handle, _run_aside(streams, send), None
        streams.stay()
        copies = send()
        hook = _hook(handle, False, send, copies) if halved else None
        return rows, counts, handle, EventOverlap(), hook

    def combine(
        self, x: Tensor, weights: Tensor, handle: Any, use_logfmt: bool, zero_copy: bool,
        asynchronous: bool, halved: bool, out: Tensor | None, overlap: bool,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:  # fmt: skip
        try:
            plan = require_handle(handle).plan
            if use_logfmt:
                raise UnavailableError("use_logfmt is set, but epflow has no LogFMT wire format")
            if overlap:
                raise UnavailableError(_NO_OVERLAP)
            if asynchronous and halved:
                raise ArgumentError(_BOTH_MODES)
            if weights is None:
                raise TypeError("topk_weights is None; it must be a tensor")
            if zero_copy:
                x, handle.staged = handle.staged, None
                if x is None:
                    raise ArgumentError(
                        "zero_copy is set, but get_next_low_latency_combine_buffer has not been "
                        "called for this handle since its last such combine"
                    )
            hidden = require_dimensions("x", x, 3, "[local experts, rows, hidden]").shape[2]
            too_wide = hidden * x.itemsize > plan.row_bytes
            if out is None:
                out = x.new_empty(handle.shape[2], hidden)
            elif too_wide and require_dimensions("out", out, 2, "2-D").shape[1] != hidden:
                raise ArgumentError(f"out has {out.shape[1]} columns; x has {hidden}")
        except Exception:
            self._refuse_combine(handle)
            raise

        def send_columns(rows: Tensor, sums: Tensor, wait: bool) -> object:
            return _native.combine(
                plan.group._native, handle.shape, handle.memory, rows=rows, weights=weights,
                weighted=True, invariant=True, out=sums, wait=wait,
            )  # fmt: skip

        def send() -> object:
            if not too_wide:
                return send_columns(x, out, not halved)
            # The routing is on dispatch's group, so the rows go in parts that fit that one.
            columns = plan.row_bytes // x.itemsize
            *first, last = zip(x.split(columns, 2), out.split(columns, 1), strict=True)
            for part in first:
                send_columns(*part, wait=True)
            return send_columns(*last, wait=not halved)

        if too_wide:
            self._widen(plan.group, hidden * x.itemsize)

        if asynchronous:
            return out, _run_aside(plan.streams, send), None
        plan.streams.stay()
        copies = send()
        return out, EventOverlap(), _hook(handle, True, send, copies) if halved else None

    def _refuse_combine(self, handle: object) -> None:
        if isinstance(handle, Handle):
            handle.plan.streams.stay()
            handle.plan.group._core.refuse("combine", LOW_LATENCY)
        else:
            self._runtime.refuse("combine", LOW_LATENCY)


def _run_aside(streams: Streams, send: Callable[[], object]) -> EventOverlap:
    """The event keeps `send` alive, and with it the arrays.

    Under graph capture, record_stream would pin them all.
    """
    return EventOverlap(streams.run(None, True, send)[1], (send,))
