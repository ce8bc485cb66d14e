"""The experts that a rank holds in an `MoE` layer: epflow's own, or the caller's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .balance.layers import LiveLayers, own_part, plan_of
from .errors import ArgumentError
from .group import Group
from .grouped import grouped_linear
from .training import mark_experts


class Experts(nn.Module):
    """This rank's gated feed-forward experts. Parameters are named and shaped as transformers'."""

    def __init__(
        self,
        group: Group,
        intermediate: int,
        activation: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        live: LiveLayers | None = None,
    ) -> None:
        super().__init__()
        self.group = group
        self.activation = activation
        local, hidden = group.local_experts, group.hidden
        like = torch.empty(0, dtype=dtype, device=group.device)
        self.gate_up_proj = nn.Parameter(like.new_empty(local, 2 * intermediate, hidden))
        self.down_proj = nn.Parameter(like.new_empty(local, hidden, intermediate))
        mark_experts(self, group)
        if live is not None:
            live.adopt(self)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Under one seed, each expert gets the same values whatever the number of ranks."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        plan = plan_of(self)
        plan = torch.arange(self.group.experts, device="cpu") if plan is None else plan
        for local, expert in enumerate(own_part(plan, self.group).tolist()):
            generator.manual_seed(seed + max(expert, 0))
            for weight in (self.gate_up_proj[local], self.down_proj[local]):
                bound = weight.shape[1] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        gates, ups = grouped_linear(rows, self.gate_up_proj, offsets).chunk(2, dim=-1)
        return grouped_linear(self.activation(gates) * ups, self.down_proj, offsets)


def adopt_experts(experts: nn.Module, group: Group) -> nn.Module:
    """Marks the caller's module as this rank's experts, if its state can be gathered and split."""
    if not isinstance(experts, nn.Module):
        raise TypeError(f"experts is of type {type(experts).__name__}; it must be an nn.Module")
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
            mark_experts(module, group)
    return experts
