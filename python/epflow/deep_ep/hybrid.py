"""The two calls of DeepEP's `HybridEPBuffer` that Megatron makes: the packed layout, from a map."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._checks import require_device, require_dimensions, require_size
from .._core import Call
from ..errors import ArgumentError, UnavailableError
from ..group import Group
from ..handle import HIGH_THROUGHPUT, PACKED, Shape
from ._high_throughput import MAX_TOPK, allocate_rows, row_bytes
from ._runtime import Runtime, require_returned
from .config import round_up

# DeepEP's handle has so many items before the last, the overflow flag.
_OTHER_ITEMS = (None,) * 10


class Handle(tuple[Tensor | None, ...]):
    """Of DeepEP's items only the last is there: int32 [1], which is 1 if the dispatch failed."""

    group: Group
    shape: Shape
    memory: Tensor
    routing_map: Tensor
    counts: Tensor


_require_handle = functools.partial(require_returned, Handle, "dispatch_with_permute")


def _as_map(
    ids: Any, weights: Tensor | None, experts: Any, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if ids is None:
        raise ArgumentError("routing_map, topk_idx and handle are all None; one must be set")
    require_dimensions("topk_idx", ids, 2, "[tokens, k]")
    # Entries of -1 land in a spare first column.
    sizes, columns = (len(ids), require_size("num_of_experts", experts, 1) + 1), ids.long() + 1
    chosen = ids.new_zeros(sizes, dtype=torch.bool).scatter_(1, columns, True)
    if weights is not None:
        probs = weights.new_zeros(sizes).scatter_(1, columns, weights)[:, 1:]
    return chosen[:, 1:], probs


def _by_choice_to_dense(weights: Tensor, routing_map: Tensor) -> Tensor:
    """A token's choices stand in the order of their experts."""
    columns = (routing_map.cumsum(1) - 1).clamp_(0, weights.shape[1] - 1)
    return weights.gather(1, columns).where(routing_map, 0)


class HybridEPBuffer:
    """One rank's end of the exchange, for CUDA or CPU tensors. Calls run on the current stream.

    The constructor neither communicates nor allocates. The first call with new shapes does both, on
    all ranks, and so cannot be under graph capture. `num_sms_dispatch_api` serves both calls, and
    the other options only tune DeepEP. Ranks may have any numbers of tokens, each with up to 32
    experts.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        self.runtime = Runtime(group, None)
        self.group, self.rank, self.group_size = group, self.runtime.rank, self.runtime.ranks
        self._local_experts = require_size("num_local_experts", num_local_experts, 1)
        self._sms = require_size("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0)

    def dispatch(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnavailableError("epflow's HybridEPBuffer has no dispatch; use dispatch_with_permute")

    def combine(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnavailableError("epflow's HybridEPBuffer has no combine; use combine_with_unpermute")

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: tuple[Any, ...] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, tuple[Any, ...]]:
        """Sends a row of `hidden` for each entry of `routing_map`, a bool [T, E].

        Gives the rows by expert, each expert's padded with zeros to `pad_multiple`; their `probs`
        [rows] and scales; the padded counts, int64 [L]; and the handle. The host waits for the
        exact size, unless `num_permuted_tokens` sets it; if more rows come, all ranks get
        `errors.CapacityError`. The counts are on the CPU, unless `non_blocking` is set. With
        `handle`, the rows follow that routing and its sizes.
        """
        runtime = self.runtime
        runtime.streams_of(hidden).stay()
        if handle is not None:
            return self._repeat(hidden, probs, scaling_factor, handle)
        exact = num_permuted_tokens is None
        try:
            tokens = len(require_dimensions("hidden", hidden, 2, "[tokens, hidden]"))
            if scaling_factor is not None:
                require_dimensions("scaling_factor", scaling_factor, 2, "[tokens, scales]")
            if routing_map is None:
                routing_map, probs = _as_map(topk_idx, topk_weights, num_of_experts, probs)
            experts = (num_of_experts_per_rank or self._local_experts) * runtime.ranks
            require_dimensions("routing_map", routing_map, 2, "[tokens, experts]")
            if routing_map.dtype != torch.bool or routing_map.shape != (tokens, experts):
                raise ArgumentError(
                    f"routing_map is {routing_map.dtype} {list(routing_map.shape)}; it must be "
                    f"torch.bool [{tokens}, {experts}]"
                )
            require_device(hidden.device, routing_map=routing_map)
            alignment = require_size("pad_multiple", pad_multiple or 1, 1)
            if num_permuted_tokens is not None:
                capacity = require_size("num_permuted_tokens", int(num_permuted_tokens), 0)
            elif non_blocking:
                raise ArgumentError("non_blocking is set; it needs num_permuted_tokens")
            elif experts > MAX_TOPK and tokens and (most := routing_map.sum(1).max()) > MAX_TOPK:
                raise UnavailableError(
                    f"routing_map gives a token {int(most)} experts; epflow allows {MAX_TOPK}"
                )
        except Exception:
            runtime.refuse("measure" if exact else "dispatch", HIGH_THROUGHPUT)
            raise

        topk = min(experts, MAX_TOPK)
        room = row_bytes(hidden, scaling_factor)
        group = runtime.group_for(hidden.device, experts, topk, room, 0)
        native, local = group._native, group.local_experts
        shape = Shape(HIGH_THROUGHPUT, PACKED, tokens, topk, alignment, 0, self._sms)
        if exact:
            capacity, packed = _native.measure(native, shape, None, ids=routing_map)
        shape = shape.with_capacity(capacity)
        try:
            memory = hidden.new_empty(_native.handle_bytes(native, shape, None), dtype=torch.uint8)
            out, out_scales = allocate_rows(hidden, scaling_factor, capacity)
            offsets = hidden.new_empty(local + 1, dtype=torch.int32)
            receipt = {"expert_offsets": offsets}
            if probs is not None:
                receipt["row_weights"] = hidden.new_empty(capacity, dtype=torch.float32)
            one = None
            if not exact:
                one, receipt["statistics"] = offsets.new_ones(1), offsets.new_empty(group.ranks, 1)
        except Exception:
            group._core.refuse("dispatch", HIGH_THROUGHPUT)
            raise
        _native.dispatch(
            native, shape, memory, ids=routing_map, weights=probs, statistics=one, receipt=receipt,
            x=hidden, scales=scaling_factor, out=out, out_scales=out_scales, quantization=0,
            wait=True,
        )  # fmt: skip

        if exact:
            padded = [round_up(count, alignment) for count in memoryview(packed).cast("i")]
            counts, failed = torch.tensor(padded, device="cpu"), offsets.new_zeros(1)
        else:
            # A failed step gathers zeros, which shows an overflow also in a graph's replay.
            counts, failed = offsets.diff().long(), 1 - receipt["statistics"][0]
            counts = counts if non_blocking else counts.cpu()
        routed = Handle((*_OTHER_ITEMS, failed))
        routed.group, routed.shape, routed.memory = group, shape, memory
        routed.routing_map, routed.counts = routing_map, counts
        return out, receipt.get("row_weights"), out_scales, counts, routed

    def _repeat(
        self, x: Tensor, probs: Tensor | None, scales: Tensor | None, handle: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]:
        try:
            shape, memory = _require_handle(handle).shape, handle.memory
            require_dimensions("hidden", x, 2, "[tokens, hidden]")
            if scales is not None:
                require_dimensions("scaling_factor", scales, 2, "[tokens, scales]")
            out, out_scales = allocate_rows(x, scales, shape.capacity)
            routing_map = out_probs = receipt = None
            if probs is not None:
                # Only a routing brings weights. The same map gives the same rows again.
                routing_map, memory = handle.routing_map, torch.empty_like(memory)
                out_probs = x.new_empty(shape.capacity, dtype=torch.float32)
                receipt = {"row_weights": out_probs}
        except Exception:
            self._refuse(handle, "cached_dispatch" if probs is None else "dispatch")
            raise
        _native.dispatch(
            handle.group._native, shape, memory, ids=routing_map, weights=probs, receipt=receipt,
            x=x, scales=scales, out=out, out_scales=out_scales, quantization=0, wait=True,
        )  # fmt: skip
        return out, out_probs, out_scales, handle.counts, handle

    def _refuse(self, handle: object, call: Call) -> None:
        if isinstance(handle, Handle):
            handle.group._core.refuse(call, HIGH_THROUGHPUT)
        else:
            self.runtime.refuse(call, HIGH_THROUGHPUT)

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: tuple[Any, ...] | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives each token's unweighted sum of `hidden`, and `probs` [rows] at home as [T, E]."""
        self.runtime.streams_of(hidden).stay()
        weights = None
        try:
            routed = _require_handle(handle)
            shape = routed.shape
            require_dimensions("hidden", hidden, 2, "[rows, hidden]")
            out = hidden.new_empty(shape.tokens, hidden.shape[1])
            if probs is not None:
                weights = hidden.new_empty(shape.tokens, shape.topk, dtype=torch.float32)
        except Exception:
            for _ in range(1 if probs is None else 2):
                self._refuse(handle, "combine")
            raise
        native = routed.group._native
        try:
            _native.combine(
                native, shape, routed.memory, rows=hidden, weighted=False, invariant=False,
                out=out, wait=True,
            )  # fmt: skip
        finally:
            # On CUDA the peers learn late of a refusal, so this step runs whatever the first did.
            if weights is not None:
                _native.return_weights(native, shape, routed.memory, row_weights=probs, out=weights)
        # Without the host's wait, a token with too many experts is found only by the kernels.
        routed.group.check()
        return out, None if weights is None else _by_choice_to_dense(weights, routed.routing_map)
