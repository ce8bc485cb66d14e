"""DeepEP V2's handle, and what the calls that share its shapes have in common."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _native
from ..group import Group
from ._high_throughput import first_ids
from ._runtime import is_capturing
from ._streams import Streams
from .config import round_up

Value = TypeVar("Value")


class Plan(NamedTuple):
    group: Group
    streams: Streams
    regime: int
    layout: int
    alignment: int
    sms: int
    capacity: int | None  # None: measured, with a wait on the host
    memory_bytes: int  # for that capacity and the most tokens
    invariant: bool  # each choice's row goes home by itself


class derived(Generic[Value]):
    """An attribute that is worked out at each reading, unless a value has been assigned to it.

    Most callers never read it. It is not cached, because a graph's replay changes the routing.
    """

    def __init__(self, compute: Callable[["EPHandle"], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, handle: "EPHandle | None", owner: object = None) -> Value:
        return self if handle is None else self._compute(handle)  # type: ignore[return-value]


def ranks_of(ids: Tensor, group: Group) -> Tensor:
    """The rank of each choice, or -1 if it goes nowhere."""
    firsts = first_ids(group.experts, group.ranks, ids.device)
    ranks = torch.bucketize(ids.long().contiguous(), firsts, right=True) - 1
    return ranks.where(ids < group.experts, -1)


def last_on_its_rank(ranks: Tensor) -> Tensor:
    """Marks each token's highest choice on each of its ranks."""
    later = (ranks[:, :, None] == ranks[:, None, :]).triu(1).any(2)
    return (ranks >= 0) & ~later


class EPHandle:
    """A dispatch's routing. Only `ElasticBuffer.dispatch` makes one.

    Attributes:
        do_expand, num_experts, expert_alignment, num_max_tokens_per_rank, num_sms: The dispatch's.
        num_unaligned_recv_tokens_per_expert: int32 [L], the local experts' true counts.
    """

    # These serve only DeepEP's forwarding between nodes.
    token_metadata_at_forward = channel_linked_list = None

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_unaligned_recv_tokens_per_expert: Tensor

    _plan: Plan
    _shape: tuple[int, ...]
    _memory: Tensor
    _source_offsets: Tensor
    _expert_offsets: Tensor
    _id_dtype: torch.dtype
    _packed_counts: bytes
    # Callers overwrite the received ids, so a cached dispatch gives them from this copy.
    _received_ids: Tensor | None = None

    def _read_by_calls(self) -> tuple[Tensor | None, ...]:
        return self._memory, vars(self).get("topk_idx"), self._received_ids, self._source_offsets

    def _counts(self) -> tuple[Tensor, Tensor]:
        return self.num_unaligned_recv_tokens_per_expert, self._expert_offsets

    @derived
    def topk_idx(self) -> Tensor:
        """The dispatch's ids: its own tensor if `do_handle_copy` was off, and otherwise a copy."""
        self._plan.streams.stay()
        _, _, tokens, topk, *_ = self._shape
        start = _native.received_tables(self._plan.group._native, self._shape, self._memory)[3]
        choices = self._memory[start : start + 16 * tokens * topk].view(torch.int16)
        ids = choices.view(tokens, topk, 8)[:, :, 0].to(self._id_dtype)
        # What a capture computes is not there until a replay.
        if not is_capturing():
            self.topk_idx = ids
        return ids

    @derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """int32 [L]: the inclusive sums of the aligned counts. When expanded, the end of each
        expert's true rows."""
        if not self.do_expand or self.expert_alignment == 1:
            return self._expert_offsets[1:]
        self._plan.streams.stay()
        return self._expert_offsets[:-1] + self.num_unaligned_recv_tokens_per_expert

    @functools.cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """The local experts' aligned counts; empty without host sync."""
        counts, alignment = memoryview(self._packed_counts).cast("i"), self.expert_alignment
        if alignment == 1:
            return counts.tolist()
        return [round_up(count, alignment) for count in counts]

    @derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """int32 [R]: the inclusive sums of the tokens that came from each rank."""
        return self._source_offsets[1:]

    @derived
    def num_recv_tokens(self) -> int:
        """The tokens received, or without host sync their bound."""
        plan = self._plan
        if plan.capacity is not None:
            return plan.group.ranks * self.num_max_tokens_per_rank
        if not self.do_expand:
            return self._shape[5]
        plan.streams.stay()
        return int(self._source_offsets[-1])

    @derived
    def num_expanded_tokens(self) -> int:
        """The sum of the aligned counts, or without host sync its bound."""
        if self._plan.capacity is None:
            return sum(self.num_recv_tokens_per_expert_list)
        sizes = (self.num_max_tokens_per_rank, self._shape[3], self.expert_alignment)
        return most_expanded_rows(self._plan.group, *sizes)

    def _received(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Each received token's (source, token, ...), and the row of each of its choices or -1.

        It gives `tokens` of them, or as many as the handle has room for. Those past the true count
        are uninitialised.
        """
        native, memory, topk = self._plan.group._native, self._memory, self._shape[3]
        room, tokens_at, choices_at, _ = _native.received_tables(native, self._shape, memory)
        count = min(tokens, room)
        origins = memory[tokens_at : tokens_at + 16 * count].view(torch.int32)
        choices = memory[choices_at : choices_at + 8 * count * topk].view(torch.int32)
        return origins.view(count, 4), choices.view(count, topk, 2)[:, :, 0]

    @derived
    def recv_src_metadata(self) -> Tensor:
        """int32 [num_recv_tokens, 2 + K]: source * M + token; source * K + the highest local
        choice; and when expanded each choice's row, or -1."""
        self._plan.streams.stay()
        origins, rows = self._received(self.num_recv_tokens)
        topk, sources = rows.shape[1], origins[:, 0]
        columns = torch.arange(topk, dtype=torch.int32, device=rows.device)
        highest = columns.where(rows >= 0, 0).amax(1)
        tokens = sources * self.num_max_tokens_per_rank + origins[:, 1]
        return torch.column_stack([tokens, sources * topk + highest, rows])

    @derived
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32 [T, K]: at a token's highest choice on each rank, own rank * M + its place among
        the tokens for that rank; elsewhere -1."""
        group = self._plan.group
        self._plan.streams.stay()
        ranks = ranks_of(self.topk_idx, group)
        # Choices that go nowhere land in a spare first column.
        sent = ranks.new_zeros(len(ranks), group.ranks + 1).scatter_(1, ranks + 1, 1)
        slots = sent.cumsum(0).gather(1, ranks + 1) + group.rank * self.num_max_tokens_per_rank - 1
        return slots.where(last_on_its_rank(ranks), -1).int()


def most_expanded_rows(group: Group, max_tokens: int, topk: int, alignment: int) -> int:
    local = group.local_experts
    rows = group.ranks * max_tokens * min(topk, local) + (alignment - 1) * local
    return round_up(rows, alignment)
