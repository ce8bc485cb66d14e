"""The library's activations: which of torch's functions they are, and their operator."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _native
from ._allocator import allocator_for
from ._torch_private import has_backward_hooks, has_forward_hooks, has_global_forward_hooks

# By name, since transformers is optional. A subclass may compute anything, so it is not listed.
_TRANSFORMERS_KINDS = {
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLUSquaredActivation": "relu2",
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# On the CPU, torch's kernels are the faster ones below this many of the first product's outputs,
# which they still find in the cache, and where the library's have no wide vectors.
_LEAST_CPU_OUTPUTS = 1 << 22
_HAS_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Activation(NamedTuple):
    """The fields of `epf_experts` that say what lies between an expert's two products."""

    kind: str  # "swiglu", "geglu" or "relu2"
    alpha: float = 1.0
    limit: float = 0.0
    up_offset: float = 0.0
    interleaved: bool = False

    def apply(self, outputs: Tensor) -> Tensor:
        """Computes it with torch, from the first product's outputs."""
        if self.kind == "relu2":
            return outputs.relu().square()
        gate, up = (
            (outputs[..., ::2], outputs[..., 1::2]) if self.interleaved else outputs.chunk(2, -1)
        )
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.up_offset:
            up = up + self.up_offset
        if self.kind == "geglu":
            return nn.functional.gelu(gate, approximate="tanh") * up
        if self.alpha == 1:
            return nn.functional.silu(gate) * up
        return gate * torch.sigmoid(gate * self.alpha) * up


def kind_of_class(function: object) -> str | None:
    """The `kind` for SiLU, GELU's tanh approximation or squared ReLU, and None for all else."""
    if function is nn.functional.silu:
        return "swiglu"
    if isinstance(function, functools.partial):
        is_gelu = function.func is nn.functional.gelu and not function.args
        return "geglu" if is_gelu and function.keywords == {"approximate": "tanh"} else None
    if not isinstance(function, nn.Module) or has_forward_hooks(function):
        return None
    owner = type(function)
    forward = owner.forward
    if getattr(forward, "__module__", None) != owner.__module__ or hasattr(forward, "__wrapped__"):
        return None  # the class has been patched
    if owner is nn.SiLU:
        return "swiglu"
    if owner is nn.GELU:
        return "geglu" if function.approximate == "tanh" else None
    if owner.__module__ == "transformers.activations":
        return _TRANSFORMERS_KINDS.get(owner.__name__)
    return None


def own_forward(function: object) -> object:
    """What has been put in the place of one module's `forward`, or None."""
    return function.__dict__.get("forward") if isinstance(function, nn.Module) else None


def is_hooked_globally(function: object) -> bool:
    return isinstance(function, nn.Module) and has_global_forward_hooks()


def is_hooked_for_backward(function: object) -> bool:
    return isinstance(function, nn.Module) and has_backward_hooks(function)


def gated_activation(function: object) -> Activation | None:
    """The library's equal of `function(gate) * up`, if it has one."""
    kind = kind_of_class(function)
    if kind is None or kind == "relu2" or own_forward(function) is not None:
        return None
    return None if is_hooked_globally(function) else Activation(kind)


def _is_operator_faster(outputs: Tensor) -> bool:
    if not outputs.is_cpu:
        return outputs.is_cuda
    # A trace must hold for other sizes too, and Inductor fuses torch's kernels itself.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return _HAS_WIDE_VECTORS and outputs.numel() >= _LEAST_CPU_OUTPUTS


def activate(activation: Activation, outputs: Tensor, offsets: Tensor) -> Tensor:
    """`activation.apply` over packed rows, in one pass over memory, and one for its gradient.

    Rows past the last offset get no defined result or gradient, and affect no other row.
    """
    if outputs.dtype not in _DTYPES or not _is_operator_faster(outputs):
        return activation.apply(outputs)
    hidden: Tensor = torch.ops.epflow.activate.default(outputs, offsets, *activation)
    return hidden


# ---- The operators. `settings` are an `Activation`'s fields. ----


def _empty_rows(like: Tensor, width: int) -> Tensor:
    return allocator_for(like)((like.shape[0], width), (width, 1), like.dtype)


def _activate_shape(outputs: Tensor, offsets: Tensor, kind: str, *rest: Any) -> Tensor:
    return _empty_rows(outputs, outputs.shape[1] // (1 if kind == "relu2" else 2))


def _activate(outputs: Tensor, offsets: Tensor, *settings: Any) -> Tensor:
    hidden = _activate_shape(outputs, offsets, *settings)
    _run(outputs, None, offsets, hidden, Activation(*settings))
    return hidden


def _activate_backward_shape(grad: Tensor, outputs: Tensor, *rest: Any) -> Tensor:
    return _empty_rows(outputs, outputs.shape[1])


def _activate_backward(grad: Tensor, outputs: Tensor, offsets: Tensor, *settings: Any) -> Tensor:
    grad_outputs = _activate_backward_shape(grad, outputs)
    _run(outputs, grad, offsets, grad_outputs, Activation(*settings))
    return grad_outputs


def _run(
    outputs: Tensor, grad: Tensor | None, offsets: Tensor, out: Tensor, activation: Activation
) -> None:
    _native.activate(outputs, grad, offsets, out, *activation, torch.get_num_threads())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.activation = Activation(*inputs[2:])
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    outputs, offsets = ctx.saved_tensors
    if torch.is_grad_enabled():  # under create_graph=True, which needs torch's own derivatives
        hidden = ctx.activation.apply(outputs)
        (grad_outputs,) = torch.autograd.grad(hidden, outputs, grad, create_graph=True)
    else:
        grad_outputs = torch.ops.epflow.activate_backward.default(
            grad, outputs, offsets, *ctx.activation
        )
    return grad_outputs, None, *(None for _ in ctx.activation)


_ARGUMENTS = (
    "Tensor outputs, Tensor offsets, str kind, float alpha, float limit, float up_offset,"
    " bool interleaved"
)
_library = torch.library.Library("epflow", "FRAGMENT")
_library.define(f"activate({_ARGUMENTS}) -> Tensor")
_library.impl("activate", _activate, "CompositeExplicitAutograd")
torch.library.register_fake("epflow::activate", _activate_shape, lib=_library)
torch.library.register_autograd("epflow::activate", _backward, setup_context=_save, lib=_library)
_library.define(f"activate_backward(Tensor grad, {_ARGUMENTS}) -> Tensor")
_library.impl("activate_backward", _activate_backward, "CompositeExplicitAutograd")
torch.library.register_fake("epflow::activate_backward", _activate_backward_shape, lib=_library)
