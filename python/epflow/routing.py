"""What a layer does with its router's choices: it counts, drops and reports them."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from .errors import ArgumentError

DropPolicy = Literal["probs", "position"]
_DROP_POLICIES = get_args(DropPolicy)
# Capacities are worked out in integers, since a rounding error would move a ceiling by one.
_FACTOR_UNIT = 1_000_000


@dataclass(frozen=True, eq=False)
class Routing:
    """What the router of an `MoE` chose for this rank's tokens, in one call.

    The leading dimensions are those of the layer's input. E includes identity experts.

    Attributes:
        logits: [..., E], the router's output, without the bias. Differentiable.
        ids: [..., K], the chosen experts, dropped ones included. They are never slots.
        counts: int64 [E], how often `ids` names each expert for tokens that are not padding.
            Other ranks' tokens and earlier calls are not in it.
        dropped: bool [..., K], the choices that `capacity_factor` kept from their experts.
    """

    logits: Tensor
    ids: Tensor
    counts: Tensor
    dropped: Tensor


# Wrappers such as FSDP look for the tensors in a module's output.
torch.export.register_dataclass(Routing, serialized_type_name="epflow.Routing")


def _bins(ids: Tensor, real: Tensor | None, experts: int) -> Tensor:
    """int64 [T * K]: each choice's expert, or `experts` for padding and for any other id."""
    valid = (ids >= 0) & (ids < experts)
    if real is not None:
        valid = valid & real[:, None]
    return ids.where(valid, experts).flatten().long()


def count_choices(ids: Tensor, real: Tensor | None, experts: int) -> Tensor:
    """int64 [experts]. torch.bincount would wait on the host."""
    bins = _bins(ids, real, experts)
    return bins.new_zeros(experts + 1).scatter_add(0, bins, torch.ones_like(bins))[:experts]


def check_dropping(factor: float | None, policy: DropPolicy) -> None:
    if factor is not None:
        if isinstance(factor, bool) or not isinstance(factor, (int, float)):
            raise TypeError(f"capacity_factor is {factor!r}; it must be a number or None")
        if not 1 / _FACTOR_UNIT <= factor < math.inf:
            raise ArgumentError(f"capacity_factor is {factor}; it must be finite and at least 1e-6")
    if policy not in _DROP_POLICIES:
        raise ArgumentError(f"drop_policy is {policy!r}; it must be one of {list(_DROP_POLICIES)}")


def drop_choices(
    ids: Tensor, weights: Tensor, real: Tensor | None, *, experts: int, identity_experts: int,
    factor: float, policy: DropPolicy,
) -> Tensor:  # fmt: skip
    """Gives `ids` with -1 for padding, and for the choices beyond each expert's capacity."""
    check_dropping(factor, policy)
    tokens, topk = ids.shape
    bins = _bins(ids, real, experts)
    # Stable sorts leave ties in the order of tokens.
    if policy == "probs":
        order = weights.detach().flatten().argsort(descending=True, stable=True)
        sorted_bins, by_expert = bins[order].sort(stable=True)
        order = order[by_expert]
    else:
        sorted_bins, order = bins.sort(stable=True)
    counts = count_choices(ids, real, experts)
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    places = torch.arange(tokens * topk, device=ids.device) - starts[sorted_bins]

    choices = experts + identity_experts
    # From a factor of `choices` on nothing is dropped, so the cap only prevents an overflow.
    share = round(min(factor, choices) * _FACTOR_UNIT) * topk
    budget = (tokens if real is None else real.sum()) * share
    beyond = (places * (choices * _FACTOR_UNIT) >= budget) & (sorted_bins < experts)
    dropped = torch.zeros_like(beyond).scatter(0, order, beyond).view(tokens, topk)
    return ids.masked_fill(dropped if real is None else dropped | ~real[:, None], -1)
