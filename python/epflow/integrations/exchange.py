"""A transformers model's passes through dispatch, this rank's experts and combine."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils.parametrize import is_parametrized

from .._arguments import any_requires_grad, widen_weights
from .._core import FOR_LAYER
from .._tags import LayerTag
from .._whole_layer import Choices, can_be_sized, run_layer, takes_plain
from ..activations import Activation
from ..balance.copied_pass import CopiedPass
from ..balance.copier import Copier
from ..balance.layers import LiveLayers
from ..balance.placement import own_part, plan_of
from ..balance.slots import choose_slots, refuse_layer
from ..errors import ArgumentError
from ..feed_forward import Weights
from ..group import Group
from ..marks import split_parameters
from ..mesh.experts import ShardedExperts, own_tensors
from ..overwrites import watch_overwrites
from .layers import Layer
from .quantized import FP8

# Added to a layer's tag while an adapter is active on its experts. Another rank's tokens pass
# through this rank's adapter, so the ranks must agree on that.
_ADAPTER_TAG = 1 << 59


class Schedule(Protocol):
    """Keeps ranks in step whose passes differ. See `uneven_ranks`."""

    def forward(self, index: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor: ...
    def enter_model(self) -> None: ...
    def leave_model(self) -> None: ...


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


class Exchange:
    """A model's group and MoE layers. Experts are plain, perhaps `live`, or else `sharded`.

    Attributes:
        recorders: Each is called with a layer's index, its ids, and which tokens are real.
        is_serving_alone: The only rank is in `uneven_ranks`, and needs no `schedule`.
    """

    def __init__(
        self, group: Group, layers: list[Layer], live: LiveLayers | None,
        sharded: ShardedExperts | None, copier: Copier | None = None,
    ) -> None:  # fmt: skip
        self.group, self.layers, self.live, self.sharded = group, layers, live, sharded
        self.copier = copier
        self.schedule: Schedule | None = None
        self.is_serving_alone = False
        self.recorders: list[Callable[[int, Tensor, Tensor | None], None]] = []
        self._tags = [LayerTag(group, None) for _ in layers]
        self._overwrites = [
            watch_overwrites(layer.experts, group) if sharded is None else None for layer in layers
        ]
        self.balances = live is not None or (sharded is not None and sharded.replicas is not None)
        # The attention mask of the pass under way, [batch, positions so far], if load is counted.
        self._mask: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), schedule=None, is_serving_alone=False, recorders=[], _mask=None)

    def watch(self, model: nn.Module) -> None:
        """`model` is one through which a pass may enter."""
        model.register_forward_pre_hook(self._enter_model, with_kwargs=True)
        model.register_forward_hook(self._leave_model, always_call=True)

    def _enter_model(self, model: nn.Module, arguments: object, named: Mapping[str, Any]) -> None:
        if self.balances or self.recorders:
            mask = named.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 2:
                self._mask = mask
        if self.schedule is not None:
            self.schedule.enter_model()

    def _leave_model(self, *arguments: object) -> None:
        if self._mask is not None:
            self._mask = None
        if self.schedule is not None:
            self.schedule.leave_model()

    def _real_tokens(self, tokens: int) -> Tensor | None:
        """None where the layer's tokens are not the last positions of the mask's rows."""
        mask = self._mask
        if mask is None or not 0 < tokens <= mask.numel() or tokens % mask.shape[0]:
            return None
        return mask[:, -(tokens // mask.shape[0]) :].flatten().to(self.group.device) != 0

    def forward(self, index: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.schedule is not None:
            # Ranks must agree on the columns, and one that only serves passes the group's most.
            if (spare := self.group.topk - ids.shape[-1]) > 0:
                ids = nn.functional.pad(ids, (0, spare), value=-1)
                weights = nn.functional.pad(weights, (0, spare))
            return self.schedule.forward(index, x, ids, weights)
        group, capacity = self.group, None
        # A single rank knows all tokens. In training, all passes take the same steps.
        infers = not self.layers[index].experts.training or self.is_serving_alone
        if group.ranks == 1 and infers and not torch.is_grad_enabled():
            fits = x.shape[0] <= group.max_tokens
            # Only in serving is low latency worth a guard on a compiled graph's tokens.
            if group.max_tokens and (
                fits if self.is_serving_alone else statically_known_true(fits)
            ):
                capacity = x.shape[0] * group.topk
        return self.run(index, x, ids, weights, autocast_dtype(group.device), capacity)

    def run(
        self, index: int, x: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype | None,
        capacity: int | None = None,
    ) -> Tensor:  # fmt: skip
        """Rows travel in `dtype`, or else in the weights'. A `capacity` means low latency."""
        group, live, sharded = self.group, self.live, self.sharded
        layer, overwrites = self.layers[index], self._overwrites[index]
        tag, low_latency = self._tags[index].for_call(), capacity is not None
        if sharded is not None:
            tag = sharded.begin_layer(index, tag + _ADAPTER_TAG * is_parametrized(layer.experts))
        copied = None if self.copier is None or low_latency else CopiedPass(self.copier, False)
        try:
            real = self._real_tokens(x.shape[0])
            for record in self.recorders:
                record(index, ids, real)
            ids = ids if sharded is None else sharded.route(ids, index, real)
            compares = overwrites is not None and overwrites.publish()
            sent = x.to(dtype or layer.dtype)
            whole = None
            if copied is None:
                whole = self._whole_layer_experts(layer, sent, ids, weights, capacity)
            choices = Choices(None, ids, widen_weights(weights))
        except Exception:
            refuse_layer(group, live, copied, low_latency, sized=False)
            raise
        options: dict[str, Any] = {}
        if live is not None or copied is not None:
            slots, options = choose_slots(
                live, copied, ids, index, real,
                lambda: own_tensors(layer.experts, layer.names, self.sharded), tag, low_latency,
                sized=False,
            )  # fmt: skip
            choices = Choices(None, slots, choices.weights)
        if whole is None:
            output, reports, results = self._run_steps(
                index, sent, choices, capacity, tag, options, copied
            )
        else:
            statistics = options.get("statistics")
            output, reports = run_layer(
                group, sent, choices, *whole, None, statistics, low_latency, capacity, tag
            )
            results = output
        if live is not None:
            live.end_layer(index, reports, results)
        if sharded is not None:
            output = sharded.end_layer(output)
        if compares and overwrites is not None:
            overwrites.compare()
        return output.to(x.dtype)

    def _whole_layer_experts(
        self, layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, capacity: int | None
    ) -> tuple[Weights, Activation] | None:
        """The experts as `run_layer` takes them, if it can run this step.

        Rows travel to FP8 experts in another form there, so all ranks must then decide alike.
        """
        group, sharded, experts = self.group, self.sharded, layer.experts
        if layer.gate is None or layer.needs_ids or not (sharded is None or sharded.fills_slots):
            return None
        if x.ndim != 2 or ids.ndim != 2 or ids.dtype == torch.bool:
            return None
        if not can_be_sized(group, x.shape[0], capacity is not None, capacity):
            return None
        if layer.form is not None and x.is_cuda and x.dtype == torch.float32:
            return None
        if torch.is_grad_enabled() and (
            experts.training
            or sharded is not None
            or any_requires_grad(x, weights, *experts.parameters())
        ):
            if layer.form == FP8 and group.ranks > 1:
                raise ArgumentError(
                    "gradients are enabled inside generate or uneven_ranks; FP8 experts give none"
                )
            return None
        if layer.form is None and (not layer.may_fuse_plain() or is_parametrized(experts)):
            return None
        own = own_tensors(experts, layer.names, sharded)
        if layer.form is not None:
            return layer.quantized_weights(layer.form, own, x.dtype), layer.gate.activation
        plain, tokens = layer.plain_weights(own), x.shape[0]
        if capacity is not None and group.ranks > 1:
            tokens = capacity // group.topk
        return (plain, layer.gate.activation) if takes_plain(group, x, plain, tokens) else None

    def _run_steps(
        self, index: int, x: Tensor, choices: Choices, capacity: int | None, tag: int,
        options: dict[str, Any], copied: CopiedPass | None,
    ) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
        """Gives the output, any gathered statistics, and the experts' results."""
        group, layer = self.group if copied is None else copied.group, self.layers[index]
        if layer.is_llama4:
            options["receipt"] = [*options.get("receipt", ()), "row_weights"]
        rows, handle = group.dispatch(
            x, choices.ids, choices.weights, low_latency=capacity is not None, capacity=capacity,
            sms=FOR_LAYER, record=layer.experts.training or self.sharded is not None, tag=tag,
            **options,
        )  # fmt: skip
        try:
            if layer.is_llama4:
                rows = rows * handle.row_weights[:, None].to(rows.dtype)
            if copied is None:
                results = self._run_experts(index, rows, handle.offsets).to(rows.dtype)
            else:
                run = functools.partial(layer.run, ids=None)
                results = copied.run(run, rows, handle.offsets).to(rows.dtype)
        except Exception:
            group._core.refuse_combine(handle)
            raise
        output = group.combine(results, handle, weighted=not layer.is_llama4)
        if copied is not None:
            copied.watch(output)
        return output, handle.receipt.get("statistics"), results

    def _run_experts(self, index: int, rows: Tensor, offsets: Tensor) -> Tensor:
        layer, group = self.layers[index], self.group
        if self.sharded is not None:
            return self.sharded.run(layer.run, layer.experts, layer.names, index, rows, offsets)
        ids = None
        if layer.needs_ids:
            plan = torch.arange(group.experts) if self.live is None else plan_of(layer.experts)
            assert plan is not None
            ids = own_part(plan, group).clamp(min=0).to(group.device)
        own = {name: getattr(layer.experts, name) for name in layer.names}
        return layer.run(own, rows, offsets, ids)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    exchange: Exchange = experts._epflow_exchange
    return exchange.forward(experts._epflow_index, hidden_states, top_k_index, top_k_weights)


def find_exchange(model: nn.Module) -> Exchange | None:
    found = (vars(module).get("_epflow_exchange") for module in model.modules())
    return next(filter(None, found), None)


def exchange_of(model: nn.Module) -> Exchange:
    if (exchange := find_exchange(model)) is None:
        raise ArgumentError(
            "model is no expert-parallel transformers model; call epflow.parallelize on it first"
        )
    return exchange


def group_of(model: nn.Module) -> Group:
    """Gives the group that `parallelize` made, or that the model's first `MoE` layer uses."""
    for _, _, group in split_parameters(model):
        return group
    raise ArgumentError("model is not expert-parallel; call epflow.parallelize on it first")
