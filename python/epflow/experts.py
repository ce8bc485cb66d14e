"""The experts that a rank holds in an `MoE` layer: epflow's own, or the caller's."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ._torch_private import has_forward_pre_hooks, is_fsdp_managed
from .activations import activate, gated_activation, is_hooked_for_backward
from .balance.copied_pass import CopiedPass
from .balance.layers import LiveLayers
from .balance.placement import own_part, plan_of
from .ddp import watch_ddp
from .errors import ArgumentError
from .feed_forward import Weights, feed_forward, suits_plain
from .group import Group
from .grouped import grouped_linear
from .integrations.peft import watch_peft
from .marks import mark_experts
from .mesh.experts import ShardedExperts, own_tensors
from .mesh.tensors import local_part

_NAMES = ("gate_up_proj", "down_proj")


class Experts(nn.Module):
    """This rank's gated feed-forward experts. Parameters are named and shaped as transformers'."""

    def __init__(
        self,
        group: Group,
        intermediate: int,
        activation: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        live: LiveLayers | None = None,
        sharded: ShardedExperts | None = None,
    ) -> None:
        super().__init__()
        self.group = group
        self.activation = activation
        self._sharded = sharded
        local, hidden = group.local_experts if sharded is None else len(sharded.own), group.hidden
        like = torch.empty(0, dtype=dtype, device=group.device)
        self.gate_up_proj = nn.Parameter(like.new_empty(local, 2 * intermediate, hidden))
        self.down_proj = nn.Parameter(like.new_empty(local, hidden, intermediate))
        _mark(self, group, sharded)
        if live is not None:
            live.adopt(self)
        self.reset_parameters()

    def _own_ids(self) -> Sequence[int]:
        if self._sharded is not None:
            return self._sharded.own
        plan = plan_of(self)
        plan = torch.arange(self.group.experts, device="cpu") if plan is None else plan
        return own_part(plan, self.group).tolist()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Under one seed, each expert gets the same values whatever the number of ranks."""
        if self._sharded is not None and is_fsdp_managed(self):
            raise ArgumentError("FSDP has split these experts again; reset them before fully_shard")
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        for local, expert in enumerate(self._own_ids()):
            generator.manual_seed(seed + max(expert, 0))
            for weights in (self.gate_up_proj, self.down_proj):
                bound = weights.shape[2] ** -0.5
                local_part(weights)[local].uniform_(-bound, bound, generator=generator)

    def _to_copy(self) -> dict[str, Tensor]:
        """This rank's weights, for a pass with `copies`."""
        if has_forward_pre_hooks(self):
            raise ArgumentError(
                "the experts module has a forward pre-hook, as fully_shard adds, but copies reads "
                "its weights before it is called; hook or shard the whole layer instead"
            )
        return own_tensors(self, _NAMES, self._sharded)

    def forward(self, rows: Tensor, offsets: Tensor, copied: CopiedPass | None = None) -> Tensor:
        if copied is not None:
            results: Tensor = copied.run(self._run, rows, offsets)
            return results
        if self._sharded is not None:
            return self._sharded.run(self._run, self, _NAMES, 0, rows, offsets)
        weights = {"gate_up_proj": self.gate_up_proj, "down_proj": self.down_proj}
        return self._run(weights, rows, offsets)

    def _run(
        self, weights: Mapping[str, Tensor], rows: Tensor, offsets: Tensor, ids: object = None
    ) -> Tensor:
        own = Weights(weights["gate_up_proj"], weights["down_proj"])
        known = gated_activation(self.activation)
        # In training, a pass without gradients keeps the bits of one with them.
        if known is not None and not self.training and suits_plain(rows, own):
            return feed_forward(rows, offsets, own, known, self.group.invariant)
        outputs = grouped_linear(rows, own.gate_up, offsets)
        if known is not None and not is_hooked_for_backward(self.activation):
            return grouped_linear(activate(known, outputs, offsets), own.down, offsets)
        gates, ups = outputs.chunk(2, dim=-1)
        return grouped_linear(self.activation(gates) * ups, own.down, offsets)


def _mark(module: nn.Module, group: Group, sharded: ShardedExperts | None) -> None:
    """Declares that the module's own parameters are experts, which under a mesh become DTensors."""
    mark_experts(module, group)
    watch_ddp()
    watch_peft()
    if sharded is not None:
        for name, own in list(module.named_parameters(recurse=False)):
            setattr(module, name, sharded.as_parameter(own, own.requires_grad))
        sharded.adopt(module)


def run_sharded(
    experts: nn.Module, sharded: ShardedExperts, rows: Tensor, offsets: Tensor
) -> Tensor:
    """Calls the caller's module with this rank's plain tensors in place of its DTensors."""

    def run(own: Mapping[str, Tensor], rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        results: Tensor = torch.func.functional_call(experts, dict(own), (rows, offsets))
        return results

    names = [name for name, each in experts.named_parameters() if isinstance(each, DTensor)]
    return sharded.run(run, experts, names, 0, rows, offsets)


def adopt_experts(experts: nn.Module, group: Group, sharded: ShardedExperts | None) -> nn.Module:
    """Marks the caller's module as this rank's experts, if its state can be gathered and split."""
    if not isinstance(experts, nn.Module):
        raise TypeError(f"experts is of type {type(experts).__name__}; it must be an nn.Module")
    if sharded is not None and sharded.experts % group.ranks:
        raise ArgumentError(
            f"{group.ranks} ranks do not divide {sharded.experts} experts, as they must for a "
            "module given as experts under a mesh"
        )
    names: dict[int, str] = {}
    for name, parameter in experts.named_parameters("experts", remove_duplicate=False):
        if parameter.shape[:1] != (group.local_experts,):
            raise ArgumentError(
                f"{name} has shape {list(parameter.shape)}; each parameter of experts must stack "
                f"this rank's {group.local_experts} experts along dimension 0"
            )
        if (first := names.setdefault(id(parameter), name)) != name:
            raise ArgumentError(
                f"{name} is also {first}; a parameter of experts must have one name"
            )
    for name, _ in experts.named_buffers("experts"):
        raise ArgumentError(
            f"{name} is a buffer, which checkpoints and DistributedDataParallel take to be equal "
            "on all ranks; make it a parameter with requires_grad=False, or a plain attribute"
        )
    for module in experts.modules():
        # One without parameters, such as an activation, may also serve elsewhere in the model.
        if module is experts or list(module.parameters(recurse=False)):
            _mark(module, group, sharded)
    return experts
