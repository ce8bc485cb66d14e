"""Finds the experts of a transformers model, and computes them over dispatched rows."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import is_parametrized

from ..activations import (
    Activation,
    activate,
    gated_activation,
    is_hooked_for_backward,
    is_hooked_globally,
)
from ..errors import ArgumentError
from ..feed_forward import Weights, feed_forward, suits_plain
from ..grouped import experts_of_rows, grouped_linear
from . import quantized
from .gates import KnownGate, recognise_gate
from .peft import WRAPPED

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_PARAMETERS = (*_WEIGHTS, *(f"{name}_bias" for name in _WEIGHTS))
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What `use_experts_implementation` of transformers 5 gives an experts module.
_INTERFACE = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")
_LLAMA4_EXPERTS = "Llama4TextExperts"
# Where transformers' configs keep the number of choices.
_TOPK_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
# By a class that marks it, why a family's experts are out of reach.
_OUT_OF_REACH = {
    "DbrxExperts": "its experts lie end to end in three matrices, outside the experts interface",
    "DogeCDMoE": "its experts are single rows of two embeddings, not feed-forward networks",
    "JetMoeParallelExperts": "its own code sorts the tokens, and its attention has experts too",
    "Mxfp4GptOssExperts": "its MXFP4 weights are rearranged for Triton; use epflow.from_pretrained",
    "NllbMoeExperts": "its experts are separate modules, not stacked weights",
    "SwitchTransformersExperts": "its experts are separate modules, not stacked weights",
    "VitPoseNaiveMoe": "it chooses an expert for a whole image by its dataset, and has no router",
}


def is_experts(module: nn.Module) -> bool:
    if type(module).__name__ == _LLAMA4_EXPERTS:
        return True
    # PEFT's wrappers may pass attributes on, so only the module's own count.
    return all(name in vars(module) or hasattr(type(module), name) for name in _INTERFACE)


@dataclass(eq=False)
class Layer:
    """One experts module.

    Attributes:
        block, attribute: Where the model keeps the module, or the adapters that wrap it.
        names: The parameters that stack the experts. Those of submodules, such as a norm after the
            experts, stay whole on every rank.
        is_llama4: The routing weight scales an expert's input, and not its output.
        gate: What lies between the products, if the library's experts can compute it.
        form: The format of quantised experts.
        invariant: As the group.
    """

    name: str
    experts: Any
    block: Any
    attribute: str
    names: tuple[str, ...]
    count: int
    hidden: int
    is_llama4: bool
    gate: KnownGate | None
    form: quantized.Format | None
    invariant: bool = False

    @property
    def outermost(self) -> nn.Module:
        """What the model calls."""
        module: nn.Module = getattr(self.block, self.attribute)
        return module

    @property
    def dtype(self) -> torch.dtype:
        if self.form is not None:
            return quantized.row_dtype(self.experts)
        # Reading the attribute would compute an adapter's parametrization.
        return next(each for each in self.experts.parameters() if each.ndim == 3).dtype  # type: ignore[no-any-return]

    @property
    def needs_ids(self) -> bool:
        return bool(getattr(self.experts, "has_post_expert_norm", False))

    def topk(self) -> int:
        """The most choices that a token can make here."""
        config = getattr(self.experts, "config", None)
        told = [getattr(config, name, None) for name in _TOPK_NAMES]
        told += [getattr(each, "top_k", None) for each in (self.block, *self.block.children())]
        for topk in told:
            if isinstance(topk, int):
                return topk
            if isinstance(topk, list) and topk:  # one for each layer
                return int(max(topk))
        raise ArgumentError(
            f"model's config has none of {', '.join(_TOPK_NAMES)}, and its router no top_k; "
            "pass topk"
        )

    def quantized_weights(
        self, form: quantized.Format, own: Mapping[str, Tensor], dtype: torch.dtype
    ) -> Weights:
        """Raises if the module has been changed in a way that the library cannot follow."""
        require_known_gate(self)
        if is_parametrized(self.experts):
            quantized.refuse_adapters()
        return quantized.weights_of(form, own, quantized.matrices_of(self.experts), dtype)

    def plain_weights(self, own: Mapping[str, Tensor]) -> Weights:
        first, second = quantized.matrices_of(self.experts)
        biases = own.get(f"{first}_bias"), own.get(f"{second}_bias")
        return Weights(own[first], own[second], None, None, *biases)

    def may_fuse_plain(self) -> bool:
        """Whether the library may compute the module now, if its weights suit."""
        # In training, a pass without gradients keeps the bits of one with them.
        if self.is_llama4 or self.experts.training or self.experts.is_transposed:
            return False
        return self._known_activation() is not None

    def _run_quantized(
        self, form: quantized.Format, own: Mapping[str, Tensor], rows: Tensor, offsets: Tensor
    ) -> Tensor:
        # The GPU's kernels take no rows of float32.
        given = rows.bfloat16() if rows.is_cuda and rows.dtype == torch.float32 else rows
        weights, gate = self.quantized_weights(form, own, given.dtype), self.gate
        assert gate is not None
        return feed_forward(given, offsets, weights, gate.activation, self.invariant).to(rows.dtype)

    def _known_activation(self) -> Activation | None:
        """What lies between the products, if the library computes it and would skip no hook."""
        experts, gate = self.experts, self.gate
        if self.is_llama4:
            return gated_activation(experts.act_fn)
        # Profilers hook all modules too, so quantised experts do not refuse such hooks.
        if gate is None or not gate.holds_for(experts) or is_hooked_globally(gate.act_fn):
            return None
        return gate.activation

    def _run_plain(self, own: Mapping[str, Tensor], rows: Tensor, offsets: Tensor) -> Tensor:
        experts, known = self.experts, self._known_activation()
        is_transposed = self.is_llama4 or experts.is_transposed
        if known is not None and self.may_fuse_plain():
            weights = self.plain_weights(own)
            if suits_plain(rows, weights):
                return feed_forward(rows, offsets, weights, known, self.invariant)

        def linear(name: str, inputs: Tensor) -> Tensor:
            weight = own[name].mT if is_transposed else own[name]
            return grouped_linear(inputs, weight, offsets, own.get(f"{name}_bias"))

        has_gate = self.is_llama4 or experts.has_gate
        outputs = linear("gate_up_proj" if has_gate else "up_proj", rows)
        if known is not None and not is_hooked_for_backward(getattr(experts, "act_fn", None)):
            inner = activate(known, outputs, offsets)
        elif self.is_llama4:
            gates, ups = outputs.chunk(2, dim=-1)
            inner = ups * experts.act_fn(gates)
        else:
            inner = experts._apply_gate(outputs) if has_gate else experts.act_fn(outputs)
        return linear("down_proj", inner)

    def run(
        self, own: Mapping[str, Tensor], rows: Tensor, offsets: Tensor, ids: Tensor | None
    ) -> Tensor:
        """`own` stacks some experts' parameters by name, and `ids` tells which experts they are."""
        if self.form is None:
            results = self._run_plain(own, rows, offsets)
        else:
            results = self._run_quantized(self.form, own, rows, offsets)
        if not self.needs_ids:
            return results
        assert ids is not None
        # Rows past the last offset take the id that is padded on.
        row_ids = nn.functional.pad(ids, (0, 1))[experts_of_rows(rows, offsets)]
        normed: Tensor = self.experts._apply_post_expert_norm(results, row_ids)
        return normed


def require_known_gate(layer: Layer) -> KnownGate:
    """Quantised experts have no way but the library's."""
    if layer.gate is None or not layer.gate.holds_for(layer.experts):
        raise ArgumentError(
            f"the activation of {layer.name} is hooked, changed, or none that epflow computes for "
            f"quantised experts; {quantized.DEQUANTISE_ADVICE}"
        )
    return layer.gate


def llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own block passes every token through every expert, scaled by 0 if not chosen."""
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    ids = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(tokens) + block.experts(tokens, ids, scores.gather(1, ids)), logits


def _require_whole_weights(name: str, experts: nn.Module) -> None:
    own = [*experts.named_parameters(recurse=False), *experts.named_buffers(recurse=False)]
    for key, tensor in own:
        if isinstance(tensor, DTensor):
            raise ArgumentError(
                f"model has {name}.{key} as a DTensor; call parallelize before fully_shard, and "
                "load without transformers' own expert or tensor parallelism"
            )
        if quantized.is_transformers_fp8(experts):
            continue
        if key not in _PARAMETERS or type(tensor.data) is not Tensor or tensor.dtype not in _DTYPES:
            raise ArgumentError(
                f"model has {name}.{key} of {tensor.dtype} on {tensor.device}; experts must be "
                "plain weights and biases of float32, float16 or bfloat16, or transformers' "
                "FP8Experts, and not quantised in another way"
            )


def _describe(model: nn.Module, name: str, experts: Any) -> Layer:
    path = name.split(".")
    while path[-1] == WRAPPED:
        path.pop()
    is_llama4 = type(experts).__name__ == _LLAMA4_EXPERTS
    if quantized.is_transformers_fp8(experts) and quantized.format_of(experts) is None:
        if name.endswith(WRAPPED):
            quantized.refuse_adapters()
        wide = (each.dtype for each in model.parameters() if each.dtype in _DTYPES)
        quantized.adopt_transformers_fp8(name, experts, next(wide))
    form = quantized.format_of(experts)
    sizes = getattr(experts, "down_proj" + (form.codes if form else "")).shape
    is_transposed = is_llama4 or (experts.is_transposed and form is None)
    layer = Layer(
        name, experts, model.get_submodule(".".join(path[:-1])), path[-1],
        tuple(key for key, _ in experts.named_parameters(recurse=False)), sizes[0],
        sizes[2 if is_transposed else 1], is_llama4,
        None if is_llama4 else recognise_gate(experts), form,
    )  # fmt: skip
    if form is not None:
        require_known_gate(layer)
    return layer


def _why_out_of_reach(model: nn.Module) -> str:
    classes = [type(module).__name__ for module in model.modules()]
    for name in (each for each in classes if each in _OUT_OF_REACH):
        return _OUT_OF_REACH[name]
    for name in (each for each in classes if each.endswith("Experts")):
        return f"its {name} runs the experts itself, which a later transformers may change"
    return "it has no experts, or code of its own for them, as trust_remote_code loads"


def describe_layers(model: nn.Module, loaded_split: bool) -> list[Layer]:
    """Gives the layers to split. `loaded_split` says that `from_pretrained` has split them."""
    modules = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not modules:
        raise ArgumentError(
            f"model, a {type(model).__name__}, has no layer that uses the experts interface of "
            f"transformers 5: {_why_out_of_reach(model)}"
        )
    for name, experts in modules.items():
        if hasattr(experts, "_epflow_exchange"):
            raise ArgumentError("model is expert-parallel already")
        if not name:
            raise ArgumentError("model is itself an experts module; pass a module that holds it")
        if not loaded_split:
            _require_whole_weights(name, experts)
    layers = [_describe(model, name, experts) for name, experts in modules.items()]
    for layer in layers:
        if hasattr(layer.block, "kernel_layer_name") and "forward" in vars(layer.block):
            raise ArgumentError(
                f"model's {type(layer.block).__name__} runs a kernel that reads all experts' "
                "weights itself; load it with use_kernels=False"
            )
    # A group has one number of experts. Dots 3 Note's vision tower has several smaller ones.
    sizes: Counter[int] = Counter()
    for layer in layers:
        sizes[layer.count] += sum(each.numel() for each in layer.experts.parameters())
    return [layer for layer in layers if layer.count == sizes.most_common(1)[0][0]]


def find_layers(model: nn.Module, loaded_split: bool) -> list[Layer]:
    """The same for a model that must have its weights."""
    layers = describe_layers(model, loaded_split)
    if others := sum(map(is_experts, model.modules())) - len(layers):
        warnings.warn(
            f"only the {len(layers)} layers with {layers[0].count} experts are split; {others} "
            "with other numbers stay whole on every rank",
            stacklevel=4,
        )
    for layer in layers:
        if any(each.is_meta for each in layer.experts.parameters()):
            raise ArgumentError(
                f"model has {layer.name} on the meta device; load its weights first, or only this "
                "rank's with epflow.from_pretrained"
            )
    return layers
