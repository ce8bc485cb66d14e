"""The library's grouped feed-forward network, as a torch operator without a gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._allocator import allocator_for
from ._torch_private import are_operators_intercepted, is_in_autograd_function
from .activations import Activation, activate
from .errors import UnavailableError
from .grouped import grouped_linear

FORMATS = {torch.float8_e4m3fn: "fp8", torch.uint8: "mxfp4"}
# The HIP back end has no kernels for the experts, so there all plain ones take torch's products.
_GPU_DTYPES = () if _native.uses_hip() else (torch.bfloat16, torch.float16)
_CPU_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ORDINARY = (Tensor, torch.nn.Parameter)
GPU_ALIGNMENT = 16
# On the CPU, torch's products are the faster ones above this many rows for each expert in use.
MOST_CPU_ROWS = 8


class Weights(NamedTuple):
    """A stack of experts, laid out as `epf_experts` says. The matrices' dtype tells the format."""

    gate_up: Tensor
    down: Tensor
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def _needs_gradient(rows: Tensor, weights: Weights) -> bool:
    return torch.is_grad_enabled() and (
        rows.requires_grad or any(each is not None and each.requires_grad for each in weights)
    )


def suits_plain(rows: Tensor, weights: Weights) -> bool:
    """Whether `feed_forward` can take the place of torch's products with these plain weights."""
    if _needs_gradient(rows, weights):
        return False
    # Reentrant checkpointing runs its first pass without gradients, and must get the second's bits.
    # A traced graph may be run with gradients later.
    if not is_compiling() and (is_in_autograd_function() or are_operators_intercepted()):
        return False
    dtype, on_gpu = rows.dtype, rows.is_cuda
    if dtype not in (_GPU_DTYPES if on_gpu else _CPU_DTYPES):
        return False
    device = "cuda" if on_gpu else "cpu"
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
        return False
    for each in weights:
        if each is not None and not (
            type(each) in _ORDINARY and each.dtype == dtype and each.is_contiguous()
        ):
            return False
    _, hidden, width = weights.down.shape
    return width > 0 and not (on_gpu and (hidden % 8 or width % 8))


def feed_forward(
    rows: Tensor, offsets: Tensor, weights: Weights, activation: Activation, invariant: bool
) -> Tensor:
    """Passes `rows[offsets[e]:offsets[e + 1]]` through expert e. A backward pass raises.

    Rows past the last offset get no defined result. Unless `invariant`, plain weights on the CPU
    take torch's products where those are faster, so a row's bits may depend on the other rows.
    """
    if is_compiling() or _needs_gradient(rows, weights) or are_operators_intercepted():
        results: Tensor = torch.ops.epflow.feed_forward.default(
            rows, offsets, *weights, *activation, invariant
        )
        return results
    return _run(rows, offsets, *weights, *activation, invariant)


def is_aligned(weights: Weights) -> bool:
    """Whether the GPU's kernels can read them."""
    addresses = 0
    for each in weights:
        if each is not None:
            addresses |= each.data_ptr()
    return addresses % GPU_ALIGNMENT == 0


def _is_for_torch(rows: Tensor, offsets: Tensor, weights: Weights, invariant: bool) -> bool:
    """It reads addresses and offsets, which a compiler does not know while it traces."""
    if rows.is_cuda:
        return not is_aligned(weights)
    if invariant or len(rows) <= MOST_CPU_ROWS:
        return False
    starts = offsets.tolist()
    return bool(starts[-1] - starts[0] > MOST_CPU_ROWS * (len(set(starts)) - 1))


def _run(
    rows: Tensor, offsets: Tensor, gate_up: Tensor, down: Tensor, gate_up_scales: Tensor | None,
    down_scales: Tensor | None, gate_up_bias: Tensor | None, down_bias: Tensor | None, kind: str,
    alpha: float, limit: float, up_offset: float, interleaved: bool, invariant: bool,
) -> Tensor:  # fmt: skip
    form = FORMATS.get(down.dtype, "plain")
    if form == "plain" and _is_for_torch(
        rows, offsets, Weights(gate_up, down, None, None, gate_up_bias, down_bias), invariant
    ):
        activation = Activation(kind, alpha, limit, up_offset, interleaved)
        inner = activate(activation, grouped_linear(rows, gate_up, offsets, gate_up_bias), offsets)
        return grouped_linear(inner, down, offsets, down_bias)
    allocate, (count, hidden) = allocator_for(rows), rows.shape
    out = allocate((count, hidden), (hidden, 1), rows.dtype)
    _native.feed_forward(
        rows, offsets, out, gate_up, down, gate_up_scales, down_scales, gate_up_bias, down_bias,
        form, kind, alpha, limit, up_offset, interleaved,
        0 if rows.is_cuda else torch.get_num_threads(), allocate, torch.uint8,
    )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.likes = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.ops.epflow.refuse_gradient(grad, *like) if need else None
        for like, need in zip(ctx.likes, ctx.needs_input_grad, strict=True)
    )


def _refuse_gradient(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, because a compiler traces the backward pass even if it never runs."""
    raise UnavailableError(
        "a backward pass has reached quantised experts, through which epflow gives no gradient; to "
        "train, load the model dequantised with transformers and call parallelize"
    )


_library = torch.library.Library("epflow", "FRAGMENT")
_library.define(
    "feed_forward(Tensor rows, Tensor offsets, Tensor gate_up, Tensor down, Tensor? gate_up_scales,"
    " Tensor? down_scales, Tensor? gate_up_bias, Tensor? down_bias, str kind, float alpha,"
    " float limit, float up_offset, bool interleaved, bool invariant) -> Tensor"
)
_library.impl("feed_forward", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "epflow::feed_forward", lambda rows, *rest: rows.new_empty(rows.shape), lib=_library
)
torch.library.register_autograd(
    "epflow::feed_forward", _backward, setup_context=_save, lib=_library
)
_library.define("refuse_gradient(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "epflow::refuse_gradient",
    lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype),
    lib=_library,
)
