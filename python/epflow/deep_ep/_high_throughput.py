"""Layout, dispatch and combine for prefill and training: the by-token layout, summed unweighted.

These functions run on the current stream. They go straight to the extension, since DeepEP's calls
are outside autograd and their host time counts.
"""

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._allocator import allocator_for
from .._checks import require_device, require_dimensions, require_size
from .._core import Call
from ..errors import ArgumentError
from ..group import Group
from ..handle import BY_TOKEN, HIGH_THROUGHPUT, Shape
from ._runtime import Runtime, is_capturing, require_returned
from .config import NODE_RANKS, round_up

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]

MAX_TOPK = 32
_MAX_ALIGNMENT = 1 << 16


class Handle(tuple[Tensor | None, ...]):
    """DeepEP's six items, with None for its channel tables and queue heads."""

    group: Group
    shape: Shape
    memory: Tensor


require_handle = functools.partial(require_returned, Handle, "dispatch")


def layout(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    allocate = allocator_for(ids)
    per_expert = allocate((experts,), (1,), torch.int32)
    per_rank = allocate((ranks,), (1,), torch.int32)
    in_rank = allocate((ids.shape[0], ranks), (ranks, 1), torch.bool)
    per_node = None
    if ranks > NODE_RANKS and ranks % NODE_RANKS == 0:
        per_node = allocate((ranks // NODE_RANKS,), (1,), torch.int32)
    _native.count_destinations(ids, per_expert, per_rank, in_rank, per_node, NODE_RANKS)
    return per_rank, per_node, per_expert, in_rank


@functools.cache
def first_ids(experts: int, ranks: int, device: torch.device) -> Tensor:
    if is_capturing():
        raise ArgumentError(
            "the first dispatch without topk_idx cannot be under graph capture; make the same "
            "call once before capturing"
        )
    share, longer = divmod(experts, ranks)
    with torch.inference_mode(False):
        # Made on the CPU and copied with a wait, so that any stream may read it afterwards.
        numbers = torch.arange(ranks, device="cpu")
        return (numbers * share + numbers.clamp(max=longer)).to(device)


def split_rows(x: Rows) -> tuple[Tensor, Tensor | None]:
    if not isinstance(x, tuple):
        return require_dimensions("x", x, 2, "[tokens, hidden]"), None
    if len(x) != 2:
        raise ArgumentError(f"x is a tuple of {len(x)}; it must be a tensor, or (data, scales)")
    data = require_dimensions("x[0]", x[0], 2, "[tokens, hidden]")
    return data, require_dimensions("x[1]", x[1], 2, "[tokens, scales]")


def parts(value: object) -> tuple[object, ...]:
    """The tensors of rows or of a bias."""
    return value if isinstance(value, tuple) else (value,)


def allocate_rows(
    x: Tensor, scales: Tensor | None, rows: int, column_major: bool = False
) -> tuple[Tensor, Tensor | None]:
    allocate, hidden = allocator_for(x), x.shape[1]
    out = allocate((rows, hidden), (hidden, 1), x.dtype)
    if scales is None:
        return out, None
    count = scales.shape[1]
    strides = (1, round_up(rows, 16 // scales.itemsize)) if column_major else (count, 1)
    return out, allocate((rows, count), strides, scales.dtype)


def row_bytes(x: Tensor, scales: Tensor | None, result_bytes: int = 4) -> int:
    """Room for whatever may follow this routing: fp32 rows, bf16 ones for FP4, or the weights."""
    scale_bytes = 0 if scales is None else 16 + 4 * scales.shape[1]
    return max(result_bytes * x.shape[1], x.shape[1] * x.itemsize + scale_bytes, 4 * MAX_TOPK)


def _ids_of_ranks(in_rank: Any, experts: int, ranks: int, device: torch.device) -> Tensor:
    """For a dispatch without ids: a token chooses the first expert of each rank that it goes to."""
    require_dimensions("is_token_in_rank", in_rank, 2, "[tokens, ranks]")
    require_device(device, is_token_in_rank=in_rank)
    if in_rank.dtype != torch.bool or in_rank.shape[1] != ranks:
        raise ArgumentError(
            f"is_token_in_rank is {in_rank.dtype} {list(in_rank.shape)}; it must be torch.bool "
            f"[tokens, {ranks}]"
        )
    ids = torch.where(in_rank, first_ids(experts, ranks, device), -1)
    return ids if ranks <= MAX_TOPK else ids.topk(MAX_TOPK).values


def route(
    runtime: Runtime, rows: Rows, in_rank: Any, per_expert: Any, given_ids: Tensor | None,
    weights: Tensor | None, alignment: int, capacity: int,
) -> tuple[Rows, Tensor | None, Tensor | None, list[int], Handle]:  # fmt: skip
    """A dispatch without a handle. `capacity` is 0 for exact sizes."""
    ranks, exact = runtime.ranks, not capacity
    try:
        x, scales = split_rows(rows)
        experts = require_dimensions("num_tokens_per_expert", per_expert, 1, "[experts]").shape[0]
        if type(alignment) is not int or not 1 <= alignment <= _MAX_ALIGNMENT:
            alignment = require_size("expert_alignment", alignment, 1)
        if not exact:
            capacity = require_size("num_worst_tokens", capacity, 0)
        if (given_ids is None) != (weights is None):
            raise ArgumentError("only one of topk_idx and topk_weights is set; they go together")
        if given_ids is not None:
            ids = require_dimensions("topk_idx", given_ids, 2, "[tokens, k]")
        elif exact:
            ids = _ids_of_ranks(in_rank, experts, ranks, x.device)
        else:
            raise ArgumentError("num_worst_tokens is set; it needs topk_idx and topk_weights")
    except Exception:
        runtime.refuse("measure" if exact else "dispatch", HIGH_THROUGHPUT)
        raise

    tokens, topk = ids.shape
    # Room for a column a rank lets dispatches with and without ids share a group.
    most_topk = max(topk, min(ranks, MAX_TOPK))
    group = runtime.group_for(x.device, experts, most_topk, row_bytes(x, scales), 0)
    native = group._native
    counts = []
    if exact:
        capacity, packed = _native.measure(
            native, Shape(HIGH_THROUGHPUT, BY_TOKEN, tokens, topk, 1, 0, 0), None, ids=ids
        )
        counts = memoryview(packed).cast("i").tolist()
    shape = Shape(HIGH_THROUGHPUT, BY_TOKEN, tokens, topk, 1, capacity, 0)
    try:
        memory = x.new_empty(_native.handle_bytes(native, shape, None), dtype=torch.uint8)
        out, out_scales = allocate_rows(x, scales, capacity)
        offsets = x.new_empty(ranks + 1, dtype=torch.int32)
        sources = offsets.new_empty(capacity)
        receipt = {"source_offsets": offsets, "row_tokens": sources}
        out_ids = out_weights = statistics = None
        if given_ids is None:
            statistics = per_expert
            receipt["statistics"] = offsets.new_empty(ranks, experts)
        else:
            out_ids = receipt["row_ids"] = ids.new_empty(capacity, topk)
            out_weights = receipt["row_weights"] = x.new_empty(capacity, topk, dtype=torch.float32)
    except Exception:
        group._core.refuse("dispatch", HIGH_THROUGHPUT)
        raise
    _native.dispatch(
        native, shape, memory, ids=ids, weights=weights, statistics=statistics, receipt=receipt,
        x=x, scales=scales, out=out, out_scales=out_scales, quantization=0, wait=True,
    )  # fmt: skip

    if given_ids is None:
        own = receipt["statistics"].narrow(1, group.first_expert, group.local_experts)
        counts = own.sum(0).tolist()
    if alignment != 1:
        counts = [round_up(count, alignment) for count in counts]
    # Only a rank's own column of DeepEP's matrix is dependable, so every column here is that one.
    prefixes = offsets.as_strided((ranks, ranks), (1, 0), 1)
    handle = Handle((prefixes, None, None, sources, in_rank, None))
    handle.group, handle.shape, handle.memory = group, shape, memory
    return out if out_scales is None else (out, out_scales), out_ids, out_weights, counts, handle


def repeat(runtime: Runtime, rows: Rows, handle: Any, with_topk: bool) -> Rows:
    """A dispatch that follows a handle."""
    try:
        shape = require_handle(handle).shape
        if with_topk:
            raise ArgumentError("topk_idx or topk_weights is set; with a handle both must be None")
        x, scales = split_rows(rows)
        out, out_scales = allocate_rows(x, scales, shape.capacity)
    except Exception:
        _refuse(runtime, handle, "cached_dispatch")
        raise
    _native.dispatch(
        handle.group._native, shape, handle.memory,
        x=x, scales=scales, out=out, out_scales=out_scales, quantization=0, wait=True,
    )  # fmt: skip
    return out if out_scales is None else (out, out_scales)


def _refuse(runtime: Runtime, handle: object, call: Call) -> None:
    if isinstance(handle, Handle):
        handle.group._core.refuse(call, HIGH_THROUGHPUT)
    else:
        runtime.refuse(call, HIGH_THROUGHPUT)


def split_bias(bias: Any) -> tuple[Any, Any]:
    if not isinstance(bias, tuple):
        return bias, None
    if len(bias) != 2:
        raise ArgumentError(f"bias is a tuple of {len(bias)}; it must be a tensor or a pair")
    return bias


def combine(
    runtime: Runtime, x: Tensor, handle: Any, weights: Tensor | None, bias: Any
) -> tuple[Tensor, Tensor | None]:
    try:
        shape = require_handle(handle).shape
        first, second = split_bias(bias)
        out = require_dimensions("x", x, 2, "[rows, hidden]").new_empty(shape.tokens, x.shape[1])
        out_weights = None
        if weights is not None:
            require_dimensions("topk_weights", weights, 2, "[rows, k]")
            out_weights = weights.new_empty(shape.tokens, weights.shape[1])
    except Exception:
        for _ in range(1 if weights is None else 2):
            _refuse(runtime, handle, "combine")
        raise
    native = handle.group._native
    try:
        _native.combine(
            native, shape, handle.memory, rows=x, weighted=False, invariant=False,
            first_addend=first, second_addend=second, out=out, wait=True,
        )  # fmt: skip
    finally:
        # DeepEP sums every column of the weights, local or not, so they travel as rows of their
        # own. On CUDA the peers learn late of a refusal, so this step runs whatever the first did.
        if weights is not None:
            _native.combine(
                native, shape, handle.memory, rows=weights, weighted=False, invariant=False,
                out=out_weights, wait=True,
            )  # fmt: skip
    return out, out_weights
