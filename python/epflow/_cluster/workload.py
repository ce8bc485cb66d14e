"""A step whose inputs every rank can work out for all ranks, and whose results are exact."""

import numpy as np
import torch
from torch import Tensor

from .. import errors
from ..group import Group
from .job import name_ranks

# DeepSeek-V3's rows and top-k.
HIDDEN, TOPK, DTYPE = 7168, 8, torch.bfloat16
ROW_BYTES = HIDDEN * DTYPE.itemsize
LOCAL_EXPERTS = 8

# A prime, so that the rows of ranks and steps do not line up.
_DISTINCT_ROWS = 1_000_003


class Rows:
    """Numbered rows, each a window of one random sequence."""

    def __init__(self, device: torch.device) -> None:
        # RandomState gives the same numbers in every release of NumPy.
        drawn = np.random.RandomState(0).randint(-(2**15), 2**15, _DISTINCT_ROWS + HIDDEN)
        bits = torch.from_numpy(drawn).to(device)
        self._bits = bits.to(torch.int16).unfold(0, HIDDEN, 1)
        self._integers = (bits % 15 - 7).to(DTYPE).unfold(0, HIDDEN, 1)

    def any_bits(self, numbers: Tensor) -> Tensor:
        return self._bits[(numbers % _DISTINCT_ROWS).to(self._bits.device)].view(DTYPE)

    def integers(self, numbers: Tensor) -> Tensor:
        """At most 7 in size. With factors and weights of 1 or 2, bfloat16 holds any sum of 8."""
        return self._integers[(numbers % _DISTINCT_ROWS).to(self._bits.device)]


def differing_rows(got: Tensor, expected: Tensor) -> Tensor:
    """bool, on the host. It compares bits."""
    if torch.equal(got.view(torch.int64), expected.view(torch.int64)):
        return torch.zeros(len(got), dtype=torch.bool)
    return (got.view(torch.int64) != expected.view(torch.int64)).any(1).cpu()


def _factor_of(experts: Tensor) -> Tensor:
    """What an expert multiplies its rows by."""
    return 1 + experts % 2


class Step:
    """A dispatch and a combine under uniform routing, with `tokens[r]` tokens on rank r."""

    def __init__(
        self, group: Group, rows: Rows, tokens: list[int], low_latency: bool, number: int
    ) -> None:
        self._group, self._rows, self._low_latency = group, rows, low_latency
        most, own = max(tokens), tokens[group.rank]
        random = np.random.RandomState(number)
        ids = torch.from_numpy(random.randint(0, group.experts, (group.ranks, most, TOPK), "int32"))
        ids[torch.arange(most) >= torch.tensor(tokens)[:, None]] = -1
        first_number = number * 104_729  # no step finds its rows left over from an earlier one

        # What arrives here, in dispatch's order: by expert, source rank, token and k.
        flat = ids.flatten()
        choices = (flat // LOCAL_EXPERTS == group.rank).nonzero().flatten()
        self._row_experts, order = flat[choices].sort(stable=True)
        self._row_numbers = first_number + choices[order] // TOPK
        self._row_sources = choices[order] // (TOPK * most)

        self._host_ids = ids[group.rank, :own].clone()
        self._ids = self._host_ids.to(group.device)
        self._weights = torch.from_numpy(random.randint(1, 3, (own, TOPK))).float().to(group.device)
        self._x = rows.integers(first_number + group.rank * most + torch.arange(own))
        self._capacity = max(len(choices), 1)

    def destinations(self) -> Tensor:
        """[tokens, TOPK]: the rank of each choice."""
        return (self._host_ids // LOCAL_EXPERTS).long()

    def round_trip(self) -> None:
        rows, handle = self._group.dispatch(
            self._x, self._ids, self._weights, low_latency=self._low_latency,
            capacity=self._capacity,
        )  # fmt: skip
        self._group.combine(rows, handle)

    def verify(self, in_arena: bool) -> None:
        """Both calls are made before anything is compared, since the peers wait for them."""
        group, count = self._group, len(self._row_experts)
        out = None if in_arena else self._x.new_zeros(self._capacity, HIDDEN)
        rows, handle = group.dispatch(
            self._x, self._ids, self._weights, low_latency=self._low_latency,
            capacity=self._capacity, out=out,
        )  # fmt: skip
        expected = self._rows.integers(self._row_numbers)
        # From the expected rows, so that a fault of dispatch does not look like one of combine.
        results = self._x.new_zeros(self._capacity, HIDDEN)
        results[:count] = expected * _factor_of(self._row_experts).to(expected)[:, None]
        combined = group.combine(results, handle)
        group.synchronize()

        counts = torch.bincount(self._row_experts - group.first_expert, minlength=LOCAL_EXPERTS)
        if handle.counts.tolist() != counts.tolist():
            raise errors.Error(
                f"dispatch gave the experts {handle.counts.tolist()} rows, not {counts.tolist()}"
            )
        if (wrong := differing_rows(rows[:count], expected)).any():
            sources = name_ranks(self._row_sources[wrong].unique().tolist())
            raise errors.Error(
                f"dispatch gave {int(wrong.sum())} wrong rows of {count}, from {sources}"
            )
        totals = (self._weights * _factor_of(self._ids)).sum(1, keepdim=True)
        if (wrong := differing_rows(combined, self._x * totals.to(DTYPE))).any():
            raise errors.Error(f"combine gave {int(wrong.sum())} wrong rows of {len(wrong)}")
