"""DeepEP's `Buffer`. Parameters keep DeepEP's names and order, since frameworks use both."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import require_dimensions, require_size
from ..errors import ArgumentError
from . import _high_throughput, _low_latency
from ._high_throughput import Rows, parts
from ._low_latency import Hook, LowLatency
from ._masks import Masks
from ._runtime import Runtime
from .config import Config, low_latency_size_hint
from .utils import EventHandle, EventOverlap

_SCRATCH_BYTES = 1 << 20


def _warn_unmeasured(name: str) -> None:
    warnings.warn(f"{name} is left as it is: epflow does not time its waits", stacklevel=3)


class Buffer:
    """One rank's end of the exchange, for CUDA or CPU tensors.

    The constructor neither communicates nor allocates. The first call with new shapes does both,
    on all ranks, and so cannot be under graph capture. Byte counts, queue pairs, link options,
    `Config` and `num_sms` only tune DeepEP, and have no effect.

    R is the number of ranks, E of experts and L of this rank's experts; T counts this rank's
    tokens, K a token's choices, and N the rows received.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        """The ranks are those of `group`, gloo or NCCL, or else of an mpi4py `comm`."""
        runtime = Runtime(group, comm)
        self.runtime: Runtime | None = runtime
        self.group = comm if group is None else group
        self.rank, self.group_size = runtime.rank, runtime.ranks
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._masks = Masks(runtime) if enable_shrink else None
        self._low_latency = LowLatency(runtime, self._masks)
        self._scratch: dict[bool, Tensor] = {}

    def destroy(self) -> None:
        """Frees the buffer's memory. Local; on CUDA it first waits for the queued calls."""
        if not self.explicitly_destroy:
            raise ArgumentError("destroy needs a buffer made with explicitly_destroy=True")
        self._alive().destroy()
        self.runtime = None
        self._scratch.clear()

    def _alive(self) -> Runtime:
        if self.runtime is None:
            raise ArgumentError("the buffer has been destroyed")
        return self.runtime

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which it does on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = require_size("new_num_sms", new_num_sms, 0)

    @staticmethod
    def capture() -> EventOverlap:
        """Marks the current stream's work, for a later call's `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return low_latency_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_experts)

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        """The stream of calls with `async_finish`."""
        return self._alive().streams_of(None).own

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Gives scratch memory that the exchange never touches, from `offset` bytes on.

        It is 1 MiB, or as much as `size` has needed. When it grows, earlier views stay behind.
        """
        if require_size("offset", offset, 0) % dtype.itemsize:
            raise ArgumentError(
                f"offset is {offset}; for {dtype} it must be a multiple of its size"
            )
        end = offset + (0 if size is None else math.prod(size) * dtype.itemsize)
        scratch = self._scratch.get(use_rdma_buffer)
        if scratch is None or len(scratch) < end:
            pieces = end // _SCRATCH_BYTES + 1
            with torch.inference_mode(False):
                grown = torch.zeros(
                    pieces * _SCRATCH_BYTES, dtype=torch.uint8, device=self._alive().device()
                )
            if scratch is not None:
                grown[: len(scratch)] = scratch
            scratch = self._scratch[use_rdma_buffer] = grown
        if size is None:
            return scratch[offset:].view(dtype)
        return scratch[offset:end].view(dtype).view(tuple(size))

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Local. Gives own tokens for each rank [R], for each 8 ranks (or None) and for each expert
        [E], which ranks each token goes to [T, R], and the event."""
        require_dimensions("topk_idx", topk_idx, 2, "[tokens, k]")
        if topk_idx.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"topk_idx has dtype {topk_idx.dtype}; it must be int32 or int64")
        experts = require_size("num_experts", num_experts, 1)
        streams = self._alive().streams_of(topk_idx)
        layout, event = streams.run(
            previous_event, async_finish, _high_throughput.layout,
            topk_idx, experts, self.group_size,
        )  # fmt: skip
        if async_finish:
            streams.share((topk_idx,), layout)
        return (*layout, EventOverlap(event))

    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """Sends each row of `x`, or of (data, scales), once to each rank that the token chose.

        Gives the rows [N, hidden] by source rank and token, their local ids and weights [N, K], the
        local experts' counts rounded up to `expert_alignment`, the handle and the event. It waits
        on the host, unless `num_worst_tokens` fixes N; the list is then empty. With `handle` the
        rows follow that routing, and only they and the event are given.
        """
        runtime = self._alive()
        streams = runtime.streams_of(x)
        ids = weights = counts = routed = None
        if handle is None:
            (rows, ids, weights, counts, routed), event = streams.run(
                previous_event, async_finish, _high_throughput.route,
                runtime, x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights,
                expert_alignment, num_worst_tokens,
            )  # fmt: skip
        else:
            with_topk = topk_idx is not None or topk_weights is not None
            rows, event = streams.run(
                previous_event, async_finish, _high_throughput.repeat,
                runtime, x, handle, with_topk,
            )  # fmt: skip
        if async_finish:
            streams.share(parts(x), parts(rows))
            if routed is None:
                streams.share((_high_throughput.require_handle(handle).memory,), ())
            elif topk_idx is None:
                streams.share((is_token_in_rank, num_tokens_per_expert), (routed.memory, *routed))
            else:
                own = (ids, weights, routed.memory, routed[0], routed[3])
                streams.share((topk_idx, topk_weights), own)
        return rows, ids, weights, counts, routed, EventOverlap(event)

    def combine(
        self,
        x: Tensor,
        handle: tuple[Any, ...],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows of `x` [N, hidden], unweighted, with `bias`.

        `topk_weights` [N, K] is summed the same way. Gives both sums and the event.
        """
        streams = self._alive().streams_of(x)
        sums, event = streams.run(
            previous_event, async_finish, _high_throughput.combine,
            self._alive(), x, handle, topk_weights, bias,
        )  # fmt: skip
        if async_finish:
            memory = _high_throughput.require_handle(handle).memory
            streams.share((x, memory, topk_weights, *parts(bias)), sums)
        return (*sums, EventOverlap(event))

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing: no call leaves anything behind that another must clear."""
        self._alive()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Rows, Tensor, tuple[Any, ...], EventOverlap, Hook | None]:
        """Sends a row for each choice, with no wait on the host.

        Gives the rows [L, R * max tokens, hidden], or FP8 rows and their column-major scales; how
        many of each expert's are valid [L]; the handle; the event; and the hook. With
        `return_recv_hook` the outputs are valid only after the hook has been called.

        `use_nvfp4` is refused, and the keywords after it serve only that.
        """
        self._alive()
        if dispatch_wait_recv_cost_stats is not None:
            _warn_unmeasured("dispatch_wait_recv_cost_stats")
        return self._low_latency.dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,
            cumulative_local_expert_recv_stats, use_fp8, round_scale, use_ue8m0, async_finish,
            return_recv_hook, use_nvfp4,
        )  # fmt: skip

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Gives each token's weighted sum [T, hidden], the event and the hook.

        The choices are those that the handle holds, so `topk_idx` is not read. The hidden size is
        that of `x`, which may differ from dispatch's.

        `overlap` is refused, and the keywords after it serve only that.
        """
        self._alive()
        if combine_wait_recv_cost_stats is not None:
            _warn_unmeasured("combine_wait_recv_cost_stats")
        return self._low_latency.combine(
            x, topk_weights, handle, use_logfmt, zero_copy, async_finish, return_recv_hook, out,
            overlap,
        )  # fmt: skip

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> Tensor:
        """Gives the rows that this handle's next combine with `zero_copy` reads in place of `x`."""
        self._alive()
        return _low_latency.staging_rows(_low_latency.require_handle(handle))

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Goes on without a rank. Collective among the survivors; earlier handles go stale."""
        self._shrinkable().update(rank_to_mask, bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Waits for earlier calls, and writes 1 for each masked rank into int32 [R].

        After a time-out it first masks the silent ranks, and is collective among the survivors. In
        a graph, in vLLM and with EPFLOW_DEEP_EP_QUERY_WAITS=0 it does not wait, and writes 2 for
        each rank that a kernel has given up on and that is not masked yet.
        """
        self._shrinkable().query(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Clears errors, and the mask if all ranks make this call. Collective.

        Otherwise the survivors go on without the ranks that have died or do not come.
        """
        self._shrinkable().clean()

    def _shrinkable(self) -> Masks:
        if self._masks is None:
            raise ArgumentError("masks need a buffer made with enable_shrink=True")
        self._alive()
        return self._masks
