"""The arguments of dispatch and combine, in the forms that the extension takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._checks import require_dimensions, require_tag
from .errors import ArgumentError
from .handle import IN_PLACE, LOW_LATENCY, ONE_LAUNCH, QUANTIZATIONS, Handle, Quantization, Shape


def any_requires_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def widen_weights(weights: Tensor | None) -> Tensor | None:
    narrow = getattr(weights, "dtype", None) in (torch.bfloat16, torch.float16)
    return weights.float() if weights is not None and narrow else weights


def weights_by_choice(ids: Tensor | None, weights: Tensor | None, topk: int) -> Tensor | None:
    """Gives the weights as [T, K], the form in which their gradient comes."""
    if ids is None or weights is None or ids.dtype is not torch.bool:
        return weights
    if require_dimensions("weights", weights, 2, "[tokens, experts]").shape != ids.shape:
        raise ArgumentError(
            f"weights has shape {list(weights.shape)}; it must be the map's, {list(ids.shape)}"
        )
    if not any_requires_grad(weights):
        return None
    # What was not chosen, or is dropped as a choice too many, lands in a spare column.
    columns = (ids.cumsum(1) - 1).where(ids, topk).clamp(max=topk)
    return weights.new_zeros(ids.shape[0], topk + 1).scatter(1, columns, weights)[:, :topk]


def require_handle(handle: Handle) -> Shape:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle is of type {type(handle).__name__}; it must be an epflow.Handle")
    return handle._shape


def require_cached(handle: Handle, tag: int, *routing: object) -> Shape:
    """Checks a cached dispatch, whose `routing` arguments must all be None."""
    shape = require_handle(handle)
    if any(given is not None for given in routing):
        raise ArgumentError("with handle, leave out ids, weights, receipt, statistics and totals")
    if require_tag(tag) not in (0, shape.tag):
        raise ArgumentError(f"tag is {tag}, but the handle's is {shape.tag}")
    return shape


def handle_flags(shape: Shape, in_place: bool, one_launch: bool, column_major: bool) -> int:
    if (in_place or one_launch) and shape.regime != LOW_LATENCY:
        raise ArgumentError(f"{'in_place' if in_place else 'one_launch'} needs low_latency=True")
    if in_place and column_major:
        raise ArgumentError(
            "in place, scales stay beside their rows; leave out column_major_scales"
        )
    return (IN_PLACE if in_place else 0) | (ONE_LAUNCH if one_launch else 0)


def quantization_code(quantize: Quantization) -> int:
    if quantize not in QUANTIZATIONS:
        raise ArgumentError(f"quantize is {quantize!r}; it must be one of {[*QUANTIZATIONS]}")
    return QUANTIZATIONS[quantize]


def receipt_fields(receipt: Sequence[str]) -> list[str]:
    if isinstance(receipt, str):
        raise TypeError(f"receipt is {receipt!r}; it must be a list of names")
    always = ("expert_counts", "expert_offsets")
    return [name for name in dict.fromkeys(receipt) if name not in always]
