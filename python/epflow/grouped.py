"""The experts' linear layers over packed rows, by torch's grouped matrix product."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .errors import ArgumentError


def grouped_linear(
    rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Gives `rows[offsets[e]:offsets[e + 1]] @ weight[e].T + bias[e]` for each expert e.

    Rows past the last offset are neither read nor given a defined result or gradient.

    Args:
        rows: [N, in], as dispatch packs them.
        weight: [L, out, in], or a transposed view with that shape.
        offsets: int32 [L + 1]: `handle.offsets`.
        bias: [L, out].
    """
    # With a weight on the meta device, torch's product would leave its result uninitialised.
    if weight.device != rows.device:
        raise ArgumentError(f"weight is on {weight.device}, but rows is on {rows.device}")
    device = rows.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    ends = offsets[1:]
    result: Tensor = torch.ops.epflow.grouped_mm(rows.to(dtype), weight.to(dtype).mT, ends)
    if bias is None:
        return result
    return result + _biases_of_rows(rows, bias.to(dtype), offsets)


def _biases_of_rows(rows: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    if bias.element_size() == 2 and bias.requires_grad and torch.is_grad_enabled():
        # On CUDA a gather's gradient adds row after row in 16 bits, where a product sums in
        # float32. This one gives the same values; its inputs fill the 16 bytes that torch needs.
        ones = bias.new_ones(rows.shape[0], 8)
        padded = torch.nn.functional.pad(bias[:, None], (0, 0, 0, 7))
        biases: Tensor = torch.ops.epflow.grouped_mm(ones, padded, offsets[1:])
        return biases
    # Spare rows take a spare bias row, which keeps their undefined gradients out of the real ones.
    experts = experts_of_rows(rows, offsets)
    return torch.nn.functional.pad(bias, (0, 0, 0, 1)).index_select(0, experts)


def experts_of_rows(rows: Tensor, offsets: Tensor) -> Tensor:
    """int64 [N]: each packed row's local expert, and L for the rows past the last offset."""
    places = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    if torch.compiler.is_compiling():
        # On CUDA, Inductor's bucketize reads sliced boundaries from the wrong place (torch 2.11).
        return (places[:, None] >= offsets[1:]).sum(1)
    return torch.bucketize(places, offsets[1:], right=True)


# An operator of our own, because torch's takes only aligned and non-empty operands, and compiles
# only for bfloat16.


@functools.cache
def _has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


def _suits_torch(matrices: Tensor) -> bool:
    steps = matrices.stride()
    aligned = [step * matrices.element_size() % 16 == 0 and step > 0 for step in steps]
    row_major = steps[-1] == 1 and aligned[-2] and steps[-2] >= matrices.shape[-1]
    column_major = steps[-2] == 1 and aligned[-1] and steps[-1] >= matrices.shape[-2]
    starts = matrices.data_ptr() % 16 == 0 and all(aligned[:-2])
    return matrices.numel() > 0 and starts and (row_major or column_major)


def _result_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = () if right.ndim == 3 else (ends.shape[0],)
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[N, in] by [L, in, out] gives [N, out]; [in, N] by [N, out] gives [L, in, out]."""
    if ends.numel() and _suits_torch(left) and _suits_torch(right) and _has_grouped_mm(left.device):
        return torch.nn.functional.grouped_mm(left, right, offs=ends).contiguous()
    result = _result_shape(left, right, ends)
    if left.numel() == 0 or right.numel() == 0:
        return result.zero_()
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if right.ndim == 3:
            torch.mm(left[start:end], right[expert], out=result[start:end])
        else:
            torch.mm(left[:, start:end], right[start:end], out=result[expert])
    return result


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, weight, ends = ctx.saved_tensors
    product, grad = torch.ops.epflow.grouped_mm, grad.contiguous()
    if weight.ndim == 2:  # this product gave a weight's gradient, so this is a second derivative
        return product(weight, grad.mT, ends).T, product(rows.T, grad, ends), None
    grad_rows = product(grad, weight.mT, ends) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return grad_rows, None, None
    # In the weight's own strides, so that accumulating it takes no copy.
    if weight.stride(-1) == 1:
        return grad_rows, product(rows.T, grad, ends), None
    return grad_rows, product(grad.T, rows, ends).mT, None


_library = torch.library.Library("epflow", "FRAGMENT")
_library.define("grouped_mm(Tensor left, Tensor right, Tensor ends) -> Tensor")
_library.impl("grouped_mm", _grouped_mm, "CompositeExplicitAutograd")
torch.library.register_fake("epflow::grouped_mm", _result_shape, lib=_library)
torch.library.register_autograd("epflow::grouped_mm", _backward, setup_context=_save, lib=_library)
