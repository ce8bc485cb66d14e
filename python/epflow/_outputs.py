"""The sizes and the memory of the arrays that a group's steps give.

`allocate_*` methods also work on fake tensors with symbolic sizes, so they serve as the operators'
shape rules.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._allocator import allocator_for
from .errors import ArgumentError, OutOfMemoryError
from .handle import BY_TOKEN, HIGH_THROUGHPUT, LOW_LATENCY, PADDED, QUANTIZATIONS, Shape

_FP8_BLOCK = 128
_SCALES_ALIGNMENT = 16  # in a slot of the window
_UE8M0 = QUANTIZATIONS["fp8_ue8m0"]

RECEIPT_FIELDS = (
    *("source_counts", "source_offsets", "source_ranges", "statistics"),
    *("row_ranks", "row_tokens", "row_weights", "row_ids"),
    *("send_counts", "send_offsets", "send_tokens", "send_choices"),
    *("token_ranks", "token_rows", "node_counts", "token_nodes", "lost_choices"),
)


def _scales_form(
    x: Tensor, scales: Tensor | None, quantization: int
) -> tuple[int, torch.dtype] | None:
    """How many scales a row arrives with, and of what type."""
    if not quantization:
        return None if scales is None else (scales.shape[1], scales.dtype)
    packed = quantization == _UE8M0
    block = _FP8_BLOCK * 4 if packed else _FP8_BLOCK
    return (x.shape[1] + block - 1) // block, torch.int32 if packed else torch.float32


class Storage(NamedTuple):
    """Where and how arrays in the received layout are allocated."""

    arena: bool  # may come from the arena
    zeroed: bool  # rows that nothing writes must be zero, because gradients sum over them
    column_major_scales: bool = False


class Outputs:
    """The part of `Core` that allocates. All of it is local."""

    def __init__(
        self, native: "_native.Group", device: torch.device, ranks: int, nodes: int,
        local_experts: int, has_arena: bool,
    ) -> None:  # fmt: skip
        self.native = native
        self.device = device
        self.ranks = ranks
        self.nodes = nodes
        self.local_experts = local_experts
        self.has_arena = has_arena
        self.window_views: dict[tuple[int, int, torch.dtype], Tensor] = {}
        self._memory_terms: dict[tuple[int, int, int], tuple[int, int, int]] = {}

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
        if self.has_arena and storage.arena and shape.regime == HIGH_THROUGHPUT:
            array = self.try_arena(sizes, dtype, strides)
        if array is None:
            array = allocator_for(like)(sizes, strides, dtype)
        return array.zero_() if storage.zeroed else array

    def try_arena(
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
        if (form := _scales_form(x, scales, quantization)) is None:
            return None
        return self._received(x, shape, *form, storage, storage.column_major_scales)

    def allocate_slots(self, x: Tensor, shape: Shape) -> Tensor:
        """Zeros, so that the entries past the counts are valid indices too."""
        experts = (self.local_experts,) if shape.layout == PADDED else ()
        return x.new_zeros((*experts, shape.capacity), dtype=torch.int32)

    def view_window(self, start: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Every slot's `columns` elements from its byte `start` on."""
        key = (start, columns, dtype)
        if key not in self.window_views:
            capsule, slot_bytes = _native.window(self.native)
            if start + columns * dtype.itemsize > slot_bytes:
                raise ArgumentError(
                    f"{columns} elements of {dtype} do not fit a slot of {slot_bytes} bytes"
                )
            with torch.inference_mode(False):
                slots = torch.from_dlpack(capsule).view(-1, slot_bytes)  # type: ignore[attr-defined]
                self.window_views[key] = slots[:, start:].view(dtype)[:, :columns]
        return self.window_views[key]

    def view_arrivals(
        self, x: Tensor, scales: Tensor | None, quantization: int
    ) -> tuple[Tensor, Tensor | None]:
        """Every slot's row and scales, as an in-place dispatch of `x` leaves them."""
        dtype = torch.float8_e4m3fn if quantization else x.dtype
        rows = self.view_window(0, x.shape[1], dtype)
        if (form := _scales_form(x, scales, quantization)) is None:
            return rows, None
        start = -(-x.shape[1] * dtype.itemsize // _SCALES_ALIGNMENT) * _SCALES_ALIGNMENT
        return rows, self.view_window(start, *form)
