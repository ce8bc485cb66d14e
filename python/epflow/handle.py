"""Handles: a step's routing, and what can be learnt from it."""

from typing import Literal, NamedTuple

from torch import Tensor

Layout = Literal["padded", "packed", "by_token"]
Quantization = Literal["fp8", "fp8_pow2", "fp8_ue8m0"]

# The values of epf_regime, epf_layout and epf_quantization.
LOW_LATENCY, HIGH_THROUGHPUT = 0, 1
PADDED, PACKED, BY_TOKEN = 0, 1, 2
LAYOUTS = {"padded": PADDED, "packed": PACKED, "by_token": BY_TOKEN}
QUANTIZATIONS = {None: 0, "fp8": 1, "fp8_pow2": 2, "fp8_ue8m0": 3}

# A capacity that the ranks have yet to measure.
EXACT = -1


class Shape(NamedTuple):
    """The fields of epf_handle, in the order in which the extension reads them."""

    regime: int
    layout: int
    tokens: int
    topk: int
    alignment: int
    capacity: int
    sms: int
    tag: int = 0

    def with_capacity(self, capacity: int) -> "Shape":
        regime, layout, tokens, topk, alignment, _, sms, tag = self
        return Shape(regime, layout, tokens, topk, alignment, capacity, sms, tag)


class Sizes(NamedTuple):
    """What `Group.measure` found."""

    capacity: int
    counts: list[int]


class Handle:
    """One step's routing. It lives in ordinary tensors, so any number of handles may be alive.

    Attributes:
        receipt: `expert_counts`, `expert_offsets`, and the fields that the call asked for.
        scales: The received rows' scales, if they were quantised or came with any.
    """

    def __init__(
        self,
        shape: Shape,
        memory: Tensor,
        receipt: dict[str, Tensor],
        weights: Tensor | None,
        exact: bool,
        scales: Tensor | None = None,
        link: Tensor | None = None,
    ) -> None:
        self.receipt = receipt
        self.scales = scales
        self._shape = shape
        self._memory = memory
        # Combine's gradient goes to these, though it reads their values from `_memory`.
        self._weights = weights
        # Every row of the received array gets written.
        self._exact = exact
        # An empty tensor from dispatch to combine. It makes autograd run dispatch's backward even
        # on a rank whose experts never looked at their rows.
        self._link = link

    @property
    def counts(self) -> Tensor:
        """int32 [L]: the rows of each local expert."""
        return self.receipt["expert_counts"]

    @property
    def offsets(self) -> Tensor:
        """int32 [L + 1]: each local expert's first row, then the end.

        In the packed layout, `offsets[1:]` is the `offs` of torch's `grouped_mm`.
        """
        return self.receipt["expert_offsets"]

    @property
    def tokens(self) -> int:
        return self._shape.tokens

    @property
    def capacity(self) -> int:
        return self._shape.capacity

    @property
    def tag(self) -> int:
        """What the ranks compare in every call with this handle."""
        return self._shape.tag
