"""DeepEP V2's `ElasticBuffer`. Parameters keep DeepEP's names and order."""

import hashlib
import socket
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import require_size
from ..errors import ArgumentError, MismatchError
from ..group import Group
from ._elastic_handle import EPHandle
from ._elastic_steps import Steps
from ._high_throughput import Rows, parts
from ._runtime import Runtime, is_capturing
from ._settings import PREFIX
from ._streams import Previous, Streams, wait_for
from .config import elastic_size_hint
from .utils import EventHandle, EventOverlap

# The SMs of high throughput: epflow's default beside other work, and DeepEP's least without.
_OVERLAPPED_SMS, _UNSHARED_SMS = 16, 64
# A rank's node, and the settings that decide which group a call goes to.
_RANK = struct.Struct("<8sqq")
_OTHER_FEATURES = ("engram", "pp_", "agrs", "all_gather")


def _count_nodes(runtime: Runtime) -> int:
    """Collective. It also compares the settings that creating a group would not."""
    node = hashlib.blake2b(str(runtime.node or socket.gethostname()).encode(), digest_size=8)
    mine = runtime.settings.low_latency_tokens
    ranks = list(_RANK.iter_unpack(runtime.bootstrap.allgather(_RANK.pack(node.digest(), *mine))))
    for rank, theirs in enumerate(ranks):
        if theirs[1:] != mine:
            raise MismatchError(
                f"{PREFIX}LOW_LATENCY_TOKENS on rank {rank} differs from this rank's; all ranks "
                "must set it alike"
            )
    return len({theirs[0] for theirs in ranks})


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """Gives the number of nodes, and the ranks of each, rounded down. Collective."""
    runtime = Runtime(group, None)
    nodes = _count_nodes(runtime)
    return nodes, runtime.ranks // nodes


def get_logical_domain_size(
    group: dist.ProcessGroup, allow_hybrid_mode: bool = True
) -> tuple[int, int]:
    """All ranks are one scale-up domain, since no output depends on the nodes' sizes."""
    return 1, group.size()


def _finish_aside(
    streams: Streams,
    previous: Previous,
    event: EventHandle,
    inputs: tuple[object, ...],
    outputs: Iterable[object],
) -> EventOverlap:
    """Keeps the arrays of an asynchronous call from being reused too early.

    Under graph capture, record_stream pins memory until the capture ends, which for the received
    rows of every layer is gigabytes. There the event keeps the inputs alive instead.
    """
    if previous is None and is_capturing():
        streams.share((), outputs)
        return EventOverlap(event, inputs)
    streams.share(inputs, outputs)
    return EventOverlap(event)


class ElasticBuffer:
    """One rank's end of the exchange, for CUDA or CPU tensors.

    The first call with new shapes allocates, on all ranks, and so cannot be under graph capture.
    Byte counts, queue pairs and link options only tune DeepEP, and have no effect. Rows always come
    in the order of `deterministic`.

    R is the number of ranks, L of this rank's experts, T of its tokens and K of a token's choices.
    M is `num_max_tokens_per_rank`, and A is `expert_alignment`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective over `group`, gloo or NCCL. `num_gpu_timeout_secs` bounds a step's waits."""
        runtime = Runtime(group, None, num_gpu_timeout_secs)
        nodes = _count_nodes(runtime)
        max_tokens = require_size("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        hidden = require_size("hidden", hidden, 0)
        if not num_gpu_timeout_secs > 0:
            raise ArgumentError(
                f"num_gpu_timeout_secs is {num_gpu_timeout_secs}; it must be positive"
            )
        if num_bytes is None:
            num_bytes = elastic_size_hint(
                runtime.ranks, max_tokens, hidden, num_topk, use_fp8_dispatch,
                allow_multiple_reduction,
            )  # fmt: skip
        self.runtime: Runtime | None = runtime
        self.group, self.rank_idx, self.num_ranks = group, runtime.rank, runtime.ranks
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, max_tokens
        self.num_allocated_qps = num_allocated_qps or self.get_theoretical_num_qps(0)
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, runtime.ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, runtime.rank
        self.num_rdma_ranks, self.num_nvlink_ranks = nodes, runtime.ranks // nodes
        self._sms = runtime.settings.sms or (
            _OVERLAPPED_SMS if prefer_overlap_with_compute else _UNSHARED_SMS
        )
        self._steps = Steps(runtime, max_tokens, hidden, self._sms, bool(allow_multiple_reduction))
        self._barrier: Group | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if any(feature in name for feature in _OTHER_FEATURES):
                raise AttributeError(
                    f"epflow's ElasticBuffer has no {name}: it serves only dispatch and combine"
                )
            raise AttributeError(f"'ElasticBuffer' object has no attribute {name!r}")

    def destroy(self) -> None:
        """Frees the buffer's memory. Local; on CUDA it first waits for the queued calls."""
        if not self.explicitly_destroy:
            raise ArgumentError("destroy needs a buffer made with explicitly_destroy=True")
        if self.runtime is not None:
            self.runtime.destroy()
            self.runtime = None

    def _alive(self) -> Runtime:
        if self.runtime is None:
            raise ArgumentError("the buffer has been destroyed")
        return self.runtime

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return elastic_size_hint(
            group.size(), num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch,
            allow_multiple_reduction,
        )  # fmt: skip

    @staticmethod
    def capture() -> EventHandle:
        """Marks the current stream's work, for a later call's `previous_event`."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        """The stream of calls with `async_with_compute_stream`."""
        return self._alive().streams_of(None).own

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs that a high-throughput call holds by default, whatever the shapes."""
        return self._sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """The transport chooses its queue pairs, so any number that is passed back will do."""
        return 1

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Makes the current stream wait for all ranks' streams. The first allocates."""
        runtime = self._alive()
        if self._barrier is None:
            self._barrier = runtime.create(runtime.device(), runtime.ranks, 1, 2, 1)
        group = self._barrier
        runtime.streams(group.device).stay()
        if with_cpu_sync:
            runtime.drain()
        group.prepare(torch.empty(0, 1, dtype=torch.int32, device=group.device), low_latency=True)
        if with_cpu_sync:
            group.synchronize()
        else:
            group.check()

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Sends each row of `x`, or of (data, scales), once to each rank that the token chose.

        Gives the rows, their local ids and weights, the handle and the event. There is a row for
        each token, by source rank, with ids and weights [rows, K]. With `do_expand` there is one
        for each choice, by expert, with no ids and weights [rows]; each expert's begin at a
        multiple of A, after rows of zeros.

        The host waits for the exact size, unless `do_cpu_sync` is False. The size is then the most
        that M allows, and the call takes the low-latency kernels if it is expanded or M is small.

        With `handle`, the rows follow that routing on its SMs, and add to no statistics.
        """
        streams = self._alive().streams_of(x)
        if previous_event_before_epilogue is not None:
            previous_event = _Both(previous_event, previous_event_before_epilogue)
        if handle is None:
            received, event = streams.run(
                previous_event, async_with_compute_stream, self._steps.route,
                x, topk_idx, topk_weights, cumulative_local_expert_recv_stats, num_experts,
                num_max_tokens_per_rank, expert_alignment, num_sms, do_handle_copy,
                do_cpu_sync is None or bool(do_cpu_sync), bool(do_expand), do_zero_padding,
                use_tma_aligned_col_major_sf,
            )  # fmt: skip
        else:
            received, event = streams.run(
                previous_event, async_with_compute_stream, self._steps.repeat,
                x, handle, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank,
                expert_alignment, do_cpu_sync, bool(do_expand), do_zero_padding,
                use_tma_aligned_col_major_sf,
            )  # fmt: skip
        if event is None:
            return (*received, EventOverlap())
        rows, ids, weights, routed = received
        inputs = (*parts(x), topk_idx, topk_weights, cumulative_local_expert_recv_stats)
        outputs = (*parts(rows), ids, weights)
        if handle is None:
            outputs += (*routed._read_by_calls(), *routed._counts())
        else:
            inputs += routed._read_by_calls()
        return (*received, _finish_aside(streams, previous_event, event, inputs, outputs))

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows of `x`, unweighted, with `bias`, on the handle's SMs.

        `topk_weights`, in the shape that dispatch gave, is only carried home to [T, K]. Gives the
        sums, those weights and the event.
        """
        streams = self._alive().streams_of(x)
        if previous_event_before_epilogue is not None:
            previous_event = _Both(previous_event, previous_event_before_epilogue)
        sums, event = streams.run(
            previous_event, async_with_compute_stream, self._steps.combine,
            x, handle, topk_weights, bias,
        )  # fmt: skip
        if event is None:
            return (*sums, EventOverlap())
        inputs = (x, topk_weights, *parts(bias), *handle._read_by_calls())
        return (*sums, _finish_aside(streams, previous_event, event, inputs, sums))


class _Both(EventHandle):
    """A call has no epilogue of its own, so all of it waits for both events."""

    __slots__ = ("_events",)

    def __init__(self, first: EventHandle | None, second: EventHandle) -> None:
        self._events = (EventHandle() if first is None else first, second)

    def current_stream_wait(self) -> None:
        for event in self._events:
            wait_for(event)
