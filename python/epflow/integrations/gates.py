"""Recognises what a transformers experts module computes between its two products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch_private import has_forward_hooks
from ..activations import Activation, kind_of_class, own_forward

# The attributes that the known gate functions read.
_SETTINGS = (
    "alpha", "limit", "swiglu_alpha", "swiglu_limit", "limit_after_act", "gate_softcap",
    "up_softcap",
)  # fmt: skip


def _clamped(kind: str | None, limit: float | None) -> Activation | None:
    return Activation(kind, limit=float(limit or 0)) if kind in ("swiglu", "geglu") else None


def _like_gpt_oss(alpha: float, limit: float | None, interleaved: bool = False) -> Activation:
    return Activation("swiglu", float(alpha), float(limit or 0), 1.0, interleaved)


def _of_fp8_experts(experts: Any, kind: str | None) -> Activation | None:
    if getattr(experts, "gate_softcap", None) or getattr(experts, "limit_after_act", False):
        return None
    if experts.swiglu_alpha is not None:
        return _like_gpt_oss(experts.swiglu_alpha, experts.limit)
    return _clamped(kind, experts.limit)


# By the owner of a gate function of transformers': from a module and the kind of its `act_fn`.
_GATES: dict[str, Callable[[Any, str | None], Activation | None]] = {
    "_default_apply_gate": lambda experts, kind: _clamped(kind, None),
    "DeepseekV4Experts": lambda experts, kind: _clamped(kind, experts.limit),
    "FP8Experts": _of_fp8_experts,
    "GptOssExperts": lambda experts, kind: _like_gpt_oss(experts.alpha, experts.limit, True),
    "MiniMaxM3VLExperts": lambda e, kind: _like_gpt_oss(e.swiglu_alpha, e.swiglu_limit),
    **dict.fromkeys(
        ("Glm5NextTextExperts", "HYV4Experts", "HYV4VLExperts"),
        lambda experts, kind: _clamped("swiglu", experts.swiglu_limit),
    ),
}


@dataclass(frozen=True, eq=False)
class KnownGate:
    """An `activation`, and what it was recognised by."""

    activation: Activation
    function: object
    act_fn: Any
    act_forward: object
    act_kind: str | None
    settings: tuple[tuple[str, object], ...]

    def holds_for(self, experts: Any) -> bool:
        """A caller may have changed or hooked the module since."""
        own, act_fn = experts.__dict__, self.act_fn
        if "_apply_gate" in own or type(experts)._apply_gate is not self.function:
            return False
        for name, value in self.settings:
            if getattr(experts, name) != value:
                return False
        if act_fn is None:
            return True
        if experts.act_fn is not act_fn or own_forward(act_fn) is not self.act_forward:
            return False
        if self.act_kind is not None:
            return kind_of_class(act_fn) == self.act_kind
        return not (isinstance(act_fn, torch.nn.Module) and has_forward_hooks(act_fn))


def _agrees(compute: Callable[[Tensor], Tensor], activation: Activation, like: Tensor) -> bool:
    """Guards against a release of transformers in which a known name computes something else."""
    device = torch.device("cpu") if like.is_meta else like.device
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device=device)
    values = torch.cat([-sizes, sizes])
    # Every pair of a gate and an up value, in both orders of the columns.
    outputs = torch.cartesian_prod(values, values).repeat_interleave(4, 0).view(-1, 8)
    outputs = torch.cat([outputs, outputs.view(-1, 4, 2).mT.flatten(1)])
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        wanted, found = activation.apply(outputs), compute(outputs.clone())
    # Formulas for GELU differ in how they lose its tail, which `up` then magnifies.
    slack = 1e-4 * wanted.abs() + 1e-6 * outputs.abs().amax(1, keepdim=True)
    return found.shape == wanted.shape and bool(((found - wanted).abs() <= slack).all())


def recognise_gate(experts: Any) -> KnownGate | None:
    """None unless the module's function is one that is listed here, and gives the same values."""
    function, act_fn = getattr(type(experts), "_apply_gate", None), getattr(experts, "act_fn", None)
    if function is None or not getattr(function, "__module__", "").startswith("transformers."):
        return None
    # Only transformers' hub kernels are expected to replace an activation's forward.
    is_trusted = own_forward(act_fn) is None or hasattr(act_fn, "kernel_layer_name")
    kind = kind_of_class(act_fn) if is_trusted else None
    if experts.has_gate:
        describe = _GATES.get(function.__qualname__.partition(".")[0])
        try:
            activation, compute = describe(experts, kind) if describe else None, experts._apply_gate
        except AttributeError:  # this release of transformers keeps the settings elsewhere
            return None
    else:
        activation, compute = Activation(kind) if kind == "relu2" else None, act_fn
    # The library reads an alpha of 0 as 1, and takes only finite numbers.
    if activation is None or not (activation.alpha > 0 and 0 <= activation.limit < math.inf):
        return None
    settings = tuple((name, vars(experts)[name]) for name in _SETTINGS if name in vars(experts))
    gate = KnownGate(activation, function, act_fn, own_forward(act_fn), kind, settings)
    if gate.holds_for(experts) and _agrees(compute, activation, next(experts.parameters())):
        return gate
    return None
