"""Handles: a step's routing, and what can be learnt from it."""

from typing import Literal, NamedTuple

from torch import Tensor

from .errors import ArgumentError

Layout = Literal["padded", "packed", "by_token"]
Quantization = Literal["fp8", "fp8_pow2", "fp8_ue8m0"]

# The values of epf_regime, epf_layout, epf_quantization and epf_handle_flags.
LOW_LATENCY, HIGH_THROUGHPUT = 0, 1
PADDED, PACKED, BY_TOKEN = 0, 1, 2
LAYOUTS = {"padded": PADDED, "packed": PACKED, "by_token": BY_TOKEN}
QUANTIZATIONS = {None: 0, "fp8": 1, "fp8_pow2": 2, "fp8_ue8m0": 3}
IN_PLACE, ONE_LAUNCH = 1, 2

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
    flags: int = 0

    def with_capacity(self, capacity: int) -> "Shape":
        regime, layout, tokens, topk, alignment, _, sms, tag, flags = self
        return Shape(regime, layout, tokens, topk, alignment, capacity, sms, tag, flags)

    def with_flags(self, flags: int) -> "Shape":
        regime, layout, tokens, topk, alignment, capacity, sms, tag, _ = self
        return Shape(regime, layout, tokens, topk, alignment, capacity, sms, tag, flags)


class Sizes(NamedTuple):
    """What `Group.measure` found."""

    capacity: int
    counts: list[int]


class Handle:
    """One step's routing. It lives in ordinary tensors, so any number of handles may be alive.

    Each field of the receipt is also a property, which raises `errors.ArgumentError` if the call
    did not ask for that field. In their shapes, "rows" is `capacity`, or [L, capacity] when padded.

    Attributes:
        receipt: `expert_counts`, `expert_offsets`, and the fields that the call asked for.
        scales: The received rows' scales, if they were quantised or came with any.
        slots: In place, int32 [rows]: each row's index in the window's rows and scales.
    """

    slots: Tensor | None = None

    # Its dispatch overflowed in `receive`, which has refused the combine's step already.
    _combine_refused = False

    def __init__(
        self,
        shape: Shape,
        memory: Tensor,
        receipt: dict[str, Tensor],
        *,
        topk_weights: Tensor | None,
        exact: bool,
        scales: Tensor | None = None,
        autograd_edge: Tensor | None = None,
    ) -> None:
        self.receipt = receipt
        self.scales = scales
        self._shape = shape
        # Bytes in which the library keeps the routing.
        self._memory = memory
        # Combine's gradient goes to these, though it reads their values from `_memory`.
        self._topk_weights = topk_weights
        # Every row of the received array gets written.
        self._exact = exact
        # An empty tensor from dispatch to combine. It makes autograd run dispatch's backward even
        # on a rank whose experts never looked at their rows.
        self._autograd_edge = autograd_edge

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

    def _field(self, name: str) -> Tensor:
        if name not in self.receipt:
            raise ArgumentError(
                f"the handle has no {name}; pass receipt=[{name!r}] to the dispatch or prepare "
                "that makes it"
            )
        return self.receipt[name]

    @property
    def expert_counts(self) -> Tensor:
        """int32 [L]: the same as `counts`."""
        return self._field("expert_counts")

    @property
    def expert_offsets(self) -> Tensor:
        """int32 [L + 1]: the same as `offsets`."""
        return self._field("expert_offsets")

    @property
    def source_counts(self) -> Tensor:
        """int32 [R]: the tokens that came from each rank."""
        return self._field("source_counts")

    @property
    def source_offsets(self) -> Tensor:
        """int32 [R + 1]: 0, then the inclusive sums of `source_counts`."""
        return self._field("source_offsets")

    @property
    def source_ranges(self) -> Tensor:
        """int32 [L, R, 2]: how many of an expert's rows came from a rank, and the first's place."""
        return self._field("source_ranges")

    @property
    def statistics(self) -> Tensor:
        """int32 [R, n]: every rank's `statistics`."""
        return self._field("statistics")

    @property
    def row_ranks(self) -> Tensor:
        """int32 [rows]: the rank that a row came from; -1 in gaps."""
        return self._field("row_ranks")

    @property
    def row_tokens(self) -> Tensor:
        """int32 [rows]: a row's token on the rank that it came from; -1 in gaps."""
        return self._field("row_tokens")

    @property
    def row_weights(self) -> Tensor:
        """float32 [rows]: each row's weight. By token [rows, K], 0 where a choice is not local."""
        return self._field("row_weights")

    @property
    def row_ids(self) -> Tensor:
        """[rows, K], by token only: local experts in their original columns, and -1 elsewhere."""
        return self._field("row_ids")

    @property
    def send_counts(self) -> Tensor:
        """int32 [R]: own tokens that go to each rank, this one included."""
        return self._field("send_counts")

    @property
    def send_offsets(self) -> Tensor:
        """int32 [R + 1]: 0, then the inclusive sums of `send_counts`."""
        return self._field("send_offsets")

    @property
    def send_tokens(self) -> Tensor:
        """int32 [T * min(R, K)]: own tokens by destination, ascending within one; then -1."""
        return self._field("send_tokens")

    @property
    def send_choices(self) -> Tensor:
        """int32, beside `send_tokens`: t * K + k for the token's first choice on that rank."""
        return self._field("send_choices")

    @property
    def token_ranks(self) -> Tensor:
        """bool [T, R]: the ranks that each token goes to."""
        return self._field("token_ranks")

    @property
    def token_rows(self) -> Tensor:
        """int32 [T, R], high throughput only: a token's place among a rank's tokens, or -1."""
        return self._field("token_rows")

    @property
    def node_counts(self) -> Tensor:
        """int32 [nodes]: own tokens that go to each node."""
        return self._field("node_counts")

    @property
    def token_nodes(self) -> Tensor:
        """bool [T, nodes]: the nodes that each token goes to."""
        return self._field("token_nodes")

    @property
    def lost_choices(self) -> Tensor:
        """bool [T, K]: the choices of experts on masked ranks, which give nothing."""
        return self._field("lost_choices")
