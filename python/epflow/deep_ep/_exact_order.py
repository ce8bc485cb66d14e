"""A combine that adds in DeepEP V2's order, and so gives its bits.

V2 starts from the bias, and then adds each rank's partial sum in the place of the token's highest
choice on that rank. epflow's kernels add by ascending rank, and the bias last. But the invariant
reduction adds in the order of the choices. So the rows go home by a second routing, whose first
choice is an identity expert that stands for the bias, and which keeps one choice for each rank.
They go as fp32, because the sum of two biases is not rounded.
"""

import torch
from torch import Tensor

from .. import _native
from .._checks import require_device, require_dimensions
from ..errors import ArgumentError
from ..group import Group
from ..handle import HIGH_THROUGHPUT, PACKED
from ._elastic_handle import EPHandle, last_on_its_rank, ranks_of
from ._high_throughput import first_ids


def _partial_sums(x: Tensor, handle: EPHandle) -> Tensor:
    """Each received token's expanded rows, summed in the order of its choices and rounded."""
    _, rows = handle._received(handle.num_recv_tokens)
    sums = x.new_zeros(len(rows), x.shape[1], dtype=torch.float32)
    for column in rows.unbind(1):
        # Past the true count they are uninitialised.
        sums += x[column.clamp(0, len(x) - 1)].where(column[:, None] >= 0, 0)
    return sums.to(x.dtype)


def _first_term(x: Tensor, tokens: int, biases: tuple[Tensor | None, ...]) -> Tensor:
    total = x.new_zeros(tokens, x.shape[1], dtype=torch.float32)
    for bias in biases:
        if bias is not None:
            require_dimensions("bias", bias, 2, "[tokens, hidden]")
            if (bias.shape, bias.dtype) != (total.shape, x.dtype):
                raise ArgumentError(
                    f"bias is {bias.dtype} {list(bias.shape)}; it must be {x.dtype} "
                    f"{list(total.shape)}"
                )
            total += bias
    return total


class Combine:
    """The constructor does all that can fail on one rank alone, and `run` the two steps."""

    def __init__(
        self, group: Group, x: Tensor, handle: EPHandle, biases: tuple[Tensor | None, ...]
    ) -> None:
        _, _, tokens, topk, alignment, capacity, sms, _ = handle._shape
        require_device(group.device, x=x)
        if x.dtype not in (torch.bfloat16, torch.float16, torch.float32) or len(x) != capacity:
            raise ArgumentError(
                f"x is {x.dtype} {list(x.shape)}; it must be {capacity} rows of bfloat16, float16 "
                "or float32"
            )
        self._group, self._dtype = group, x.dtype
        self._first = _first_term(x, tokens, biases)
        ids, ranks = handle.topk_idx.long(), ranks_of(handle.topk_idx, group)
        kept = ranks >= 0
        if not handle._plan.invariant:
            # With all of a rank's tokens at one expert, the packed rows stand as they do by token.
            ids = first_ids(group.experts, group.ranks, x.device)[ranks]
            kept, alignment = last_on_its_rank(ranks), 1
            if handle.do_expand:
                x = _partial_sums(x, handle)
        self._ids = torch.nn.functional.pad(ids.where(kept, -1), (1, 0), value=group.experts)
        self._rows, self._out = x.float(), torch.empty_like(self._first)
        self._shape = (HIGH_THROUGHPUT, PACKED, tokens, topk + 1, alignment, len(x), sms, 0)
        memory_bytes = _native.handle_bytes(group._native, self._shape, None)
        self._memory = x.new_empty(memory_bytes, dtype=torch.uint8)

    def run(self) -> Tensor:
        native, shape, memory = self._group._native, self._shape, self._memory
        _native.prepare(
            native, shape, memory, ids=self._ids, weights=None, statistics=None, receipt={},
            totals=None,
        )  # fmt: skip
        _native.combine(
            native, shape, memory, rows=self._rows, identity=self._first, weighted=False,
            invariant=True, out=self._out, wait=True,
        )  # fmt: skip
        return self._out.to(self._dtype)
