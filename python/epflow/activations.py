"""The activations that the library's experts compute, and which of torch's functions they are."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._torch_private import has_forward_hooks, has_global_forward_hooks

# By name, since transformers is optional. A subclass may compute anything, so it is not listed.
_TRANSFORMERS_KINDS = {
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLUSquaredActivation": "relu2",
}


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


def gated_activation(function: object) -> Activation | None:
    """The library's equal of `function(gate) * up`, if it has one."""
    kind = kind_of_class(function)
    if kind is None or kind == "relu2" or own_forward(function) is not None:
        return None
    return None if is_hooked_globally(function) else Activation(kind)
