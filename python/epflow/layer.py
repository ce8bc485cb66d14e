"""A whole expert-parallel layer."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ._arguments import any_requires_grad
from ._checks import require_device, require_tensors
from ._core import FOR_LAYER
from ._tags import LayerTag
from ._torch_private import has_forward_hooks, has_global_forward_hooks
from ._whole_layer import Choices, can_be_sized, gated, run_layer, takes_plain
from .activations import Activation, gated_activation
from .balance.copied_pass import CopiedPass
from .balance.copier import Copies, check_copies, copier_for, refuse_copies
from .balance.layers import LiveLayers, Rebalance, is_wanted
from .balance.slots import choose_slots, refuse_layer
from .bias import BiasedLayer, check_update_rate
from .errors import ArgumentError
from .experts import Experts, adopt_experts, run_sharded
from .feed_forward import Weights
from .gating import gate
from .group import Group
from .mesh.experts import ShardedExperts
from .overwrites import watch_overwrites
from .routing import DropPolicy, Routing, check_dropping, count_choices, drop_choices

_EXPERTS_FORWARD = Experts.forward


class MoE(BiasedLayer):
    """A router, dispatch, this rank's experts, and combine. Its forward pass is collective.

    Attributes:
        router: The linear layer that gives the logits. It is the same on all ranks.
        experts: This rank's experts.
        bias: With `bias`, a buffer [E] that steers the choice, at first zero. It stays float32.
        low_latency: The regime. All ranks may change it between steps.
        capacity: The most rows that this rank takes; see `Group.dispatch`.
        bias_update_rate, capacity_factor, drop_policy: As given. They may change between steps.
    """

    experts: nn.Module

    def __init__(
        self,
        group: Group,
        intermediate: int | None,
        *,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
        experts: nn.Module | None = None,
        shared: nn.Module | None = None,
        bias: bool = False,
        bias_update_rate: float | None = None,
        capacity_factor: float | None = None,
        drop_policy: DropPolicy = "probs",
        low_latency: bool = False,
        capacity: int | None = None,
        rebalance: Rebalance = False,
        copies: Copies = False,
        tag: int | None = None,
        **gating: Any,
    ) -> None:
        """Takes the sizes, dtype and device from `group`, which layers may share.

        Args:
            group: The ranks that hold the experts. If it was made from a DeviceMesh, this call is
                collective, the experts are DTensors, and each backward pass averages the layer's
                gradients over the mesh.
            intermediate: The width of an expert; None with `experts`.
            activation: Applied to the gate half of an expert's first product.
            experts: Your own module in place of the gated experts. `experts(rows, offsets)` maps
                [N, H] to [N, H], where local expert e has `rows[offsets[e]:offsets[e + 1]]`. Each
                of its parameters, also in submodules, stacks this rank's experts along dimension 0.
            shared: An expert that every token passes through, from [T, H] to [T, H].
            bias: Adds the buffer `bias`.
            bias_update_rate: The step of `epflow.update_biases`, for which the layer then counts
                its choices in training mode.
            capacity_factor: An expert takes at most ceil(capacity_factor * T * K / E) choices of
                each rank, where T is that rank's tokens without padding. The rest add nothing.
            drop_policy: Which choices an expert keeps: "probs", those of the highest weights; or
                "position", those of the earliest tokens.
            rebalance: Replicates and moves experts as the load shifts: True, or a dict of options.
                It makes this call collective, and `self.group` a group over slots.
            copies: In high throughput, copies busy experts to idle ranks for each step: True, or a
                dict of "spare_slots" and "cost". It makes this call collective.
            tag: Tells this layer from the group's others, so that ranks which call different layers
                raise `errors.MismatchError`. None numbers layers in the order of construction.
            **gating: Keywords of `epflow.gate`, such as `score` and `renormalize`.
        """
        _check_experts(experts, intermediate, activation, rebalance)
        mesh_rebalances = group.mesh is not None and is_wanted(rebalance)
        wanted = check_copies(copies, mesh_rebalances=mesh_rebalances, activations=[activation])
        if wanted and experts is not None:
            refuse_copies("a module given as experts")
        check_update_rate(bias_update_rate, bias)
        check_dropping(capacity_factor, drop_policy)
        super().__init__(group, bias, bias_update_rate)
        # Kept, because a group over slots counts slots as its experts.
        self._routed_experts = group.experts
        choices = group.experts + group.identity_experts
        self._live, self._sharded, given_group = None, None, group
        if group.mesh is not None:
            self._sharded = ShardedExperts(
                group.mesh, rebalance, experts=group.experts, layers=1,
                identity_experts=group.identity_experts,
            )  # fmt: skip
            if self._sharded.slots != group.experts:
                group = group._over_slots(self._sharded.slots, self._sharded.statistics)
            self._sharded.attach(group, self)
        elif is_wanted(rebalance):
            self._live = LiveLayers(
                group.process_group, rebalance, loaded=False, experts=group.experts,
                identity_experts=group.identity_experts, device=group.device,
                timeout=group._deadline.seconds,
                bounds_rows=bool(low_latency) and capacity is not None,
            )  # fmt: skip
            group = group._over_slots(self._live.rebalancer.slots, self._live.statistics)
            self._live.attach(group)
        self.group, self.gating = group, gating
        self.low_latency, self.capacity = low_latency, capacity
        self.capacity_factor, self.drop_policy = capacity_factor, drop_policy
        self.router = nn.Linear(group.hidden, choices, False, group.device, group.dtype)
        if experts is None:
            assert intermediate is not None
            self.experts = Experts(
                group, intermediate, activation, group.dtype, self._live, self._sharded
            )
        else:
            self.experts = adopt_experts(experts, group, self._sharded)
        self._copier = copier_for(given_group, group, copies, [self.experts.parameters()])
        self.shared = shared
        no_logits = torch.zeros(0, choices, dtype=torch.float32, device=group.device)
        gate(no_logits, group.topk, **gating)  # refuses a bad rule now
        self._has_own_experts = experts is None
        self._overwrites = (
            None if self._sharded is not None else watch_overwrites(self.experts, group)
        )
        if self._sharded is not None:
            self._sharded.data_parallel.broadcast_new(self.parameters())
        # Last, so that a layer that is refused takes no number.
        self._tag = LayerTag(group, tag)

    @overload
    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None,
        return_routing: Literal[False] = False,
    ) -> Tensor: ...  # fmt: skip

    @overload
    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None,
        return_routing: Literal[True],
    ) -> tuple[Tensor, Routing]: ...  # fmt: skip

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None,
        return_routing: bool = False,
    ) -> Tensor | tuple[Tensor, Routing]:  # fmt: skip
        """Maps [..., H] to [..., H]. Each rank has its own tokens, and may have none.

        Args:
            x: [..., H].
            mask: [...], of bool or an integer type, and zero for padding. Padding is left out of
                the counts, the bias update, rebalancing's load and the experts' capacity.
            ids: [..., K], of int32 or int64: the experts to use, whatever the router prefers. -1
                chooses nothing. Their weights still come from the router's logits.
            return_routing: Returns `(output, routing)`; see `epflow.Routing`.
        """
        group, live, sharded, tag = self.group, self._live, self._sharded, self._tag.for_call()
        tag = tag if sharded is None else sharded.begin_layer(0, tag)
        choices, routing, copied = None, None, None
        if self._copier is not None and not self.low_latency:
            copied = CopiedPass(self._copier, self.capacity is not None)
        carried: dict[str, Any] = {}
        low_latency, sized = bool(self.low_latency), self.capacity is not None
        try:
            tokens, real, ids = _flatten_inputs(group, x, mask, ids)
            logits = self.router(tokens)
            # Under autocast the logits have its dtype, and the rows travel in it too.
            if tokens.dtype != logits.dtype:
                tokens = tokens.to(logits.dtype)
            addend = None if self.shared is None else self.shared(tokens).to(tokens.dtype)
            whole = None if copied else self._whole_layer_experts(tokens, logits, addend)
            if whole is not None and ids is None and live is None and not return_routing:
                choices = self._choices_by_logits(logits)
            if choices is None:
                weights, ids, routing = self._gate(logits, real, ids, x.shape[:-1], return_routing)
                ids = ids if sharded is None else sharded.route(ids, 0, real)
                choices = Choices(None, ids, weights)
            compares = self._overwrites is not None and self._overwrites.publish()
        except Exception:
            refuse_layer(group, live, copied, low_latency, sized)
            raise
        if ids is not None and (live is not None or copied is not None):
            slots, carried = choose_slots(
                live, copied, ids, 0, real, self._experts_to_copy, tag, low_latency, sized
            )
            choices = Choices(None, slots, choices.weights)
        if whole is None:
            output, reports, results = self._run_steps(
                tokens, choices, addend, tag, carried, copied
            )
        else:
            output, reports = run_layer(
                group, tokens, choices, *whole, addend, carried.get("statistics"),
                self.low_latency, self.capacity, tag,
            )  # fmt: skip
            results = output
        if x.ndim != 2:
            output = output.view(x.shape)
        if live is not None:
            live.end_layer(0, reports, results)
        if sharded is not None:
            output = sharded.end_layer(output)
        if compares and self._overwrites is not None:
            self._overwrites.compare()
        return output if routing is None else (output, routing)

    def _experts_to_copy(self) -> dict[str, Tensor]:
        # Unwrapping would silently drop what the wrapper adds, such as an adapter.
        if not isinstance(self.experts, Experts):
            refuse_copies(f"a {type(self.experts).__name__} around or in place of the experts")
        return self.experts._to_copy()

    def _whole_layer_experts(
        self, tokens: Tensor, logits: Tensor, addend: Tensor | None
    ) -> tuple[Weights, Activation] | None:
        """The experts as `run_layer` takes them, if nothing is lost by not calling their module."""
        group, experts, sharded, capacity = self.group, self.experts, self._sharded, self.capacity
        # In training, a pass without gradients keeps the bits of one with them.
        if self.training or type(experts) is not Experts or experts.training:
            return None
        if "forward" in experts.__dict__ or Experts.forward is not _EXPERTS_FORWARD:
            return None
        if has_forward_hooks(experts) or has_global_forward_hooks():
            return None
        if torch.is_grad_enabled() and (
            sharded is not None
            or any_requires_grad(logits, addend, self.gating.get("expert_scale"))
        ):
            return None
        if capacity is not None and not (isinstance(capacity, int) and capacity > 0):
            return None
        count, activation = tokens.shape[0], gated_activation(experts.activation)
        if activation is None or not can_be_sized(group, count, self.low_latency, capacity):
            return None
        if sharded is None:
            weights = Weights(experts.gate_up_proj, experts.down_proj)
        elif sharded.fills_slots:
            weights = Weights(*sharded.own_tensors(experts, ("gate_up_proj", "down_proj")).values())
        else:
            return None
        takes = takes_plain(group, tokens, weights, count * group.ranks)
        return (weights, activation) if takes else None

    def _choices_by_logits(self, logits: Tensor) -> Choices | None:
        """None unless `run_layer` can do the gating too."""
        group = self.group
        if self.capacity_factor is not None or logits.ndim != 2:
            return None
        if logits.shape[1] != group.experts + group.identity_experts:
            return None
        return gated(logits, self._float32_bias(), self.gating)

    def _run_steps(
        self, tokens: Tensor, choices: Choices, addend: Tensor | None, tag: int,
        carried: dict[str, Any], copied: CopiedPass | None,
    ) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
        """Gives the output, any gathered statistics, and the experts' results."""
        group, sharded = self.group if copied is None else copied.group, self._sharded
        rows, handle = group.dispatch(
            tokens, choices.ids, choices.weights, low_latency=self.low_latency,
            capacity=self.capacity, sms=FOR_LAYER, record=self.training or sharded is not None,
            tag=tag, **carried,
        )  # fmt: skip
        try:
            if copied is not None:
                results = self.experts(rows, handle.offsets, copied)
            elif sharded is None or self._has_own_experts:
                results = self.experts(rows, handle.offsets)
            else:
                results = run_sharded(self.experts, sharded, rows, handle.offsets)
            _check_results(results, rows)
        except Exception:
            group._core.refuse_combine(handle)
            raise
        identity = tokens if group.identity_experts else None
        addends = [] if addend is None else [addend]
        output = group.combine(results, handle, identity=identity, addends=addends)
        if copied is not None:
            copied.watch(output)
        return output, handle.receipt.get("statistics"), results

    def _gate(
        self, logits: Tensor, real: Tensor | None, given: Tensor | None, leading: torch.Size,
        return_routing: bool,
    ) -> tuple[Tensor, Tensor, Routing | None]:  # fmt: skip
        """Gives the weights and ids to dispatch, and the `Routing` if it is asked for."""
        topk, bias = self.group.topk, self._float32_bias()
        weights, ids = gate(logits, topk, bias=bias, ids=given, **self.gating)
        kept = ids
        if self.capacity_factor is not None:
            kept = drop_choices(
                ids, weights, real, experts=self._routed_experts,
                identity_experts=self.group.identity_experts, factor=self.capacity_factor,
                policy=self.drop_policy,
            )  # fmt: skip
        updates_bias = self.training and self.bias_update_rate is not None
        if not (updates_bias or return_routing):
            return weights, kept, None
        choices = logits.shape[1]
        counts = count_choices(ids, real, choices)
        if updates_bias:
            self._add_counts(counts)
        if not return_routing:
            return weights, kept, None
        ids, dropped = ids.reshape(*leading, topk), (kept != ids).reshape(*leading, topk)
        return weights, kept, Routing(logits.reshape(*leading, choices), ids, counts, dropped)

    def extra_repr(self) -> str:
        return repr(self.group)


def _check_experts(
    experts: nn.Module | None, intermediate: int | None, activation: object, rebalance: Rebalance
) -> None:
    if experts is None:
        if intermediate is None:
            raise ArgumentError("intermediate is None; it must be an int, unless experts is given")
    elif intermediate is not None:
        raise ArgumentError(f"intermediate is {intermediate!r}; with experts it must be None")
    elif activation is not nn.functional.silu:
        raise ArgumentError(f"activation is {activation!r}; with experts, leave it out")
    elif is_wanted(rebalance):
        raise ArgumentError(
            "rebalance moves only the layer's own experts, not a module given as experts; leave "
            "one of the two out, or move your weights with epflow.balance.Rebalancer"
        )


def _flatten_inputs(
    group: Group, x: Tensor, mask: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gives the tokens [T, H], which of them are real [T], and the ids [T, K]."""
    if not isinstance(x, Tensor):
        require_tensors(x=x)
    if x.ndim == 0 or x.shape[-1] != group.hidden:
        raise ArgumentError(f"x has shape {list(x.shape)}; it must be [..., {group.hidden}]")
    if mask is not None:
        require_device(group.device, mask=mask)
        # An additive mask is zero for the real tokens, so it would be read the wrong way round.
        if mask.is_floating_point() or mask.is_complex():
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool or an integer type")
        if mask.shape != x.shape[:-1]:
            raise ArgumentError(
                f"mask has shape {list(mask.shape)}; it must be {list(x.shape[:-1])}, one entry "
                "for each token of x"
            )
        mask = mask.reshape(-1).bool()
    if ids is not None:
        require_device(group.device, ids=ids)
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids has dtype {ids.dtype}; it must be torch.int32 or torch.int64")
        if ids.shape != (*x.shape[:-1], group.topk):
            raise ArgumentError(
                f"ids has shape {list(ids.shape)}; it must be {[*x.shape[:-1], group.topk]}, "
                f"{group.topk} choices for each token of x"
            )
        ids = ids.reshape(-1, group.topk)
    return x if x.ndim == 2 else x.reshape(-1, group.hidden), mask, ids


def _check_results(results: object, rows: Tensor) -> None:
    if not isinstance(results, Tensor):
        raise TypeError(f"experts returned a {type(results).__name__}; it must return a tensor")
    if results.shape != rows.shape:
        raise ArgumentError(
            f"experts returned shape {list(results.shape)}; it must be {list(rows.shape)}, like "
            "the rows, also where those go on past the last offset"
        )
