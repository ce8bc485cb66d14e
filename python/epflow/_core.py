"""The exchange's steps with their outputs allocated, below autograd and torch.compile.

`allocate_*` methods also work on fake tensors with symbolic sizes, so they serve as the operators'
shape rules.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._allocator import allocator_for
from .errors import ArgumentError, CapacityError, Error, OutOfMemoryError
from .handle import BY_TOKEN, HIGH_THROUGHPUT, LOW_LATENCY, PADDED, QUANTIZATIONS, Shape

_FP8_BLOCK = 128
_UE8M0 = QUANTIZATIONS["fp8_ue8m0"]

RECEIPT_FIELDS = (
    *("source_counts", "source_offsets", "source_ranges", "statistics"),
    *("row_ranks", "row_tokens", "row_weights", "row_ids"),
    *("send_counts", "send_offsets", "send_tokens", "send_choices"),
    *("token_ranks", "token_rows", "node_counts", "token_nodes", "lost_choices"),
)

# For each kind of call, the extension's function and its arguments after the handle. "follow" is a
# dispatch along an earlier routing.
_REFUSALS: dict[str, tuple[Any, ...]] = {
    "measure": (_native.measure, None),
    "prepare": (_native.prepare, None, None, None, {}, None),
    "dispatch": (_native.dispatch, *[None] * 3, {}, *[None] * 5, 0, True),
    "follow": (_native.dispatch, *[None] * 9, 0, True),
    "combine": (_native.return_weights, None, None),
}


class Storage(NamedTuple):
    """Where and how arrays in the received layout are allocated."""

    arena: bool  # may come from the arena
    zeroed: bool  # rows that nothing writes must be zero, because gradients sum over them
    column_major_scales: bool = False


class Core:
    """The native group, and what sizing its arrays takes."""

    # Operators name their group by a string, which is all that a compiled graph can hold.
    by_key: ClassVar[weakref.WeakValueDictionary[str, "Core"]] = weakref.WeakValueDictionary()
    _serials = itertools.count()

    def __init__(
        self, native: "_native.Group", device: torch.device, *, ranks: int, nodes: int,
        local_experts: int, has_arena: bool, describe: str,
    ) -> None:  # fmt: skip
        self.native = native
        self.device = device
        self.ranks = ranks
        self.nodes = nodes
        self.local_experts = local_experts
        self._has_arena = has_arena
        self._memory_terms: dict[tuple[int, int, int], tuple[int, int, int]] = {}
        # Compiled graphs are cached on disk, so the key holds all that their shapes depend on.
        self.key = (
            f"{next(self._serials)} {_native.version()} {ranks} {nodes} {local_experts} {describe}"
        )
        self.by_key[self.key] = self

    # A rank that cannot make a call must still use up its step, or its next call would be paired
    # with the peers' present one. The library does that for a handle with no choices.

    def refuse_measure(self, regime: int) -> None:
        self._refuse("measure", regime)

    def refuse_prepare(self, regime: int) -> None:
        self._refuse("prepare", regime)

    def refuse_dispatch(self, regime: int, routes: bool) -> None:
        self._refuse("dispatch" if routes else "follow", regime)

    def refuse_combine(self, regime: int) -> None:
        self._refuse("combine", regime)

    def _refuse(self, call: str, regime: int) -> None:
        if is_compiling():
            torch.ops.epflow.refuse(torch.empty(0, device=self.device), self.key, call, regime)
        else:
            self.refuse_now(call, regime)

    def refuse_now(self, call: str, regime: int) -> None:
        function, *arguments = _REFUSALS[call]
        with contextlib.suppress(Error, TypeError):
            function(self.native, Shape(regime, PADDED, 0, 0, 0, 0, 0), None, *arguments)

    def end_overflowed_step(self, next_call: str, regime: int) -> None:
        """In low latency only the rank that lacks room fails, and its peers go on to `next_call`.

        The exception takes this rank out of the step, so it refuses that call now.
        """
        if regime == LOW_LATENCY:
            self.refuse_now(next_call, regime)

    def arena_tensor(
        self, sizes: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()
    ) -> Tensor:
        count = math.prod(sizes)
        if count == 0:
            return torch.empty(sizes, dtype=dtype, device=self.device)
        if strides:
            count = 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        capsule = _native.allocate(self.native, count * dtype.itemsize)
        storage = torch.from_dlpack(capsule).untyped_storage()  # type: ignore[attr-defined]
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, sizes, strides)

    def _received(
        self, like: Tensor, shape: Shape, columns: int, dtype: torch.dtype, storage: Storage,
        column_major: bool = False,
    ) -> Tensor:  # fmt: skip
        rows = shape.capacity
        sizes: tuple[int, ...] = (self.local_experts, rows, columns)
        strides: tuple[int, ...] = (rows * columns, columns, 1)
        if column_major:
            step = 16 // dtype.itemsize
            pitch = (rows + step - 1) // step * step
            strides = (pitch * columns, 1, pitch)
        if shape.layout != PADDED:
            sizes, strides = sizes[1:], strides[1:]
        array = None
        if self._has_arena and storage.arena and shape.regime == HIGH_THROUGHPUT:
            array = self._try_arena(sizes, dtype, strides)
        if array is None:
            array = allocator_for(like)(sizes, strides, dtype)
        return array.zero_() if storage.zeroed else array

    def _try_arena(
        self, sizes: Sequence[int], dtype: torch.dtype, strides: Sequence[int]
    ) -> Tensor | None:
        # A graph would go on writing to the memory after the tensor had given it back.
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        try:
            return self.arena_tensor(sizes, dtype, strides)
        except OutOfMemoryError:
            return None

    def _memory_bytes(self, shape: Shape) -> int:
        """A bound on epf_handle_bytes that is linear, so that it holds for symbolic sizes too."""
        kind = (shape.regime, shape.layout, int(shape.topk))
        if kind not in self._memory_terms:
            base, token, row = (
                _native.handle_bytes(
                    self.native, Shape(*kind[:2], tokens, kind[2], 1, rows, 0), None
                )
                for tokens, rows in ((0, 0), (1, 0), (0, 1))
            )
            self._memory_terms[kind] = (base, token - base, row - base)
        base, token, row = self._memory_terms[kind]
        return base + token * shape.tokens + row * shape.capacity

    def allocate_routing(
        self, ids: Tensor, shape: Shape, fields: Sequence[str], statistics: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Gives a handle's memory and its receipt."""
        allocate = allocator_for(ids)
        memory = allocate((self._memory_bytes(shape),), (1,), torch.uint8)
        receipt = {
            "expert_counts": allocate((self.local_experts,), (1,), torch.int32),
            "expert_offsets": allocate((self.local_experts + 1,), (1,), torch.int32),
        }
        for name in fields:
            sizes, dtype = self._field(name, ids, shape, statistics)
            receipt[name] = ids.new_empty(*sizes, dtype=dtype)
        return memory, receipt

    def _field(
        self, name: str, ids: Tensor, shape: Shape, statistics: Tensor | None
    ) -> tuple[tuple[int, ...], torch.dtype]:
        ranks = self.ranks
        rows = (self.local_experts, shape.capacity) if shape.layout == PADDED else (shape.capacity,)
        match name:
            case "source_counts" | "send_counts":
                return (ranks,), torch.int32
            case "source_offsets" | "send_offsets":
                return (ranks + 1,), torch.int32
            case "source_ranges":
                return (self.local_experts, ranks, 2), torch.int32
            case "statistics":
                return (ranks, 0 if statistics is None else statistics.numel()), torch.int32
            case "row_ranks" | "row_tokens":
                return rows, torch.int32
            case "row_weights":
                return (*rows, shape.topk) if shape.layout == BY_TOKEN else rows, torch.float32
            case "row_ids" if shape.layout == BY_TOKEN:
                return (*rows, shape.topk), torch.int64 if ids.dtype is torch.bool else ids.dtype
            case "send_tokens" | "send_choices":
                return (shape.tokens * min(ranks, shape.topk),), torch.int32
            case "token_ranks":
                return (shape.tokens, ranks), torch.bool
            case "token_rows" if shape.regime != LOW_LATENCY:
                return (shape.tokens, ranks), torch.int32
            case "node_counts":
                return (self.nodes,), torch.int32
            case "token_nodes":
                return (shape.tokens, self.nodes), torch.bool
            case "lost_choices":
                return (shape.tokens, shape.topk), torch.bool
        raise ArgumentError(
            f"receipt names {name!r}; its fields are {', '.join(RECEIPT_FIELDS)} (row_ids only by "
            "token, and token_rows only in high throughput)"
        )

    def allocate_rows(self, x: Tensor, shape: Shape, quantization: int, storage: Storage) -> Tensor:
        dtype = torch.float8_e4m3fn if quantization else x.dtype
        return self._received(x, shape, x.shape[1], dtype, storage)

    def allocate_scales(
        self, x: Tensor, scales: Tensor | None, shape: Shape, quantization: int, storage: Storage
    ) -> Tensor | None:
        if quantization:
            packed = quantization == _UE8M0
            block = _FP8_BLOCK * 4 if packed else _FP8_BLOCK
            count, dtype = (
                (x.shape[1] + block - 1) // block,
                torch.int32 if packed else torch.float32,
            )
        elif scales is not None:
            count, dtype = scales.shape[1], scales.dtype
        else:
            return None
        return self._received(x, shape, count, dtype, storage, storage.column_major_scales)

    def measure(self, ids: Tensor, shape: Shape) -> tuple[int, bytes]:
        return _native.measure(self.native, shape.with_capacity(0), None, ids)

    def dispatch(
        self, shape: Shape, memory: Tensor | None, x: Tensor, scales: Tensor | None,
        ids: Tensor | None, weights: Tensor | None, statistics: Tensor | None,
        fields: Sequence[str], quantization: int, storage: Storage,
        out: Tensor | None = None, totals: Tensor | None = None, wait: bool = True,
    ) -> tuple[Tensor, Tensor | None, Tensor, dict[str, Tensor] | None, object]:  # fmt: skip
        """Routes by `ids`, or else by `memory`. The last result must live until the receive."""
        receipt = None
        try:
            if ids is not None:
                memory, receipt = self.allocate_routing(ids, shape, fields, statistics)
                if storage.zeroed and "row_weights" in receipt:
                    receipt["row_weights"].zero_()
            if out is None:
                out = self.allocate_rows(x, shape, quantization, storage)
            out_scales = self.allocate_scales(x, scales, shape, quantization, storage)
        except Exception:
            self.refuse_dispatch(shape.regime, ids is not None)
            raise
        assert memory is not None
        try:
            kept = _native.dispatch(
                self.native, shape, memory, ids, weights, statistics, receipt, totals,
                x, scales, out, out_scales, quantization, wait,
            )  # fmt: skip
        except CapacityError:
            self.end_overflowed_step("combine", shape.regime)
            raise
        return out, out_scales, memory, receipt, kept

    def combine(
        self, shape: Shape, memory: Tensor, rows: Tensor, weights: Tensor | None,
        identity: Tensor | None, weighted: bool, invariant: bool, first: Tensor | None,
        second: Tensor | None, out: Tensor | None = None, wait: bool = True,
    ) -> tuple[Tensor, object]:  # fmt: skip
        try:
            if out is None:
                hidden = rows.shape[-1]
                out = allocator_for(rows)((shape.tokens, hidden), (hidden, 1), rows.dtype)
        except Exception:
            self.refuse_combine(shape.regime)
            raise
        kept = _native.combine(
            self.native, shape, memory, rows, weights, identity, weighted, invariant,
            first, second, out, wait,
        )  # fmt: skip
        return out, kept
