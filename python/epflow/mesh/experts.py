"""What a layer's pass does under a mesh, for `MoE` and `parallelize` alike."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..balance.layers import Rebalance, is_wanted
from ..group import Group
from .data_parallel import DataParallel
from .replicas import Replicas, RunExperts
from .state import shard_state
from .tensors import as_shard, experts_per_rank, own_experts, own_range

# On a module whose parameters are DTensors of experts.
MARK = "_epflow_sharded"
# A reset gathers a few words. Loads that are more than the most are gathered in several steps.
_FEWEST_STATISTICS, _MOST_STATISTICS = 3, 1024


class ShardedExperts:
    """Routes to, and runs, the experts of one or more layers.

    Attributes:
        slots: The `experts` of the group that it needs: as many on each rank, some perhaps unused.
        statistics: The `max_statistics` that it needs of that group.
        own: The ids of this rank's experts.
    """

    def __init__(
        self, mesh: DeviceMesh, rebalance: Rebalance, *, experts: int, layers: int,
        identity_experts: int = 0,
    ) -> None:  # fmt: skip
        self.ep, self.experts = mesh["ep"], experts
        self.own = own_range(experts, self.ep)
        self.slots = experts_per_rank(experts, self.ep) * self.ep.size()
        self.replicas, self.statistics = None, _FEWEST_STATISTICS
        if is_wanted(rebalance):
            self.replicas = Replicas(
                rebalance if isinstance(rebalance, Mapping) else {}, self.ep, experts=experts,
                layers=layers, identity_experts=identity_experts,
            )  # fmt: skip
            self.slots = self.replicas.slots
            self.statistics += min(layers * experts, _MOST_STATISTICS)

    def attach(self, group: Group, model: nn.Module) -> None:
        """`model` holds the parameters whose gradients are to be averaged."""
        self.data_parallel = DataParallel(model, group)
        with torch.inference_mode(False):
            self._own_ids = torch.arange(len(self.own), device=group.device) + self.own.start
        if self.replicas is not None:
            self.replicas.attach(group)

    def as_parameter(self, own: Tensor, requires_grad: bool) -> nn.Parameter:
        return nn.Parameter(as_shard(own.detach(), self.experts, self.ep), requires_grad)

    def adopt(self, module: nn.Module) -> None:
        setattr(module, MARK, self)
        module.register_load_state_dict_pre_hook(shard_state)

    def begin_layer(self, layer: int, tag: int) -> int:
        """Gives the tag to dispatch with. It may be collective, so it comes before any refusal."""
        return tag if self.replicas is None else self.replicas.begin_layer(layer, tag)

    def route(self, ids: Tensor, layer: int, counted: Tensor | None) -> Tensor:
        """Gives the group's slots for the ids. `counted` marks the tokens that count as load."""
        if self.replicas is not None:
            slots: Tensor = self.replicas.route(ids, layer, counted)
            return slots
        unused = self.slots - self.experts
        return ids.where(ids < self.experts, ids + unused) if unused else ids

    @property
    def fills_slots(self) -> bool:
        """Whether each rank's slots are exactly its own experts."""
        return self.replicas is None and self.slots == self.experts

    def own_tensors(self, module: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
        """This rank's parts of the module's parameters of these names."""
        own = {}
        for name in names:
            path, _, last = name.rpartition(".")
            own[name] = own_experts(module.get_submodule(path), last, self.experts, self.ep)
        return own

    def run(
        self, run: RunExperts, module: nn.Module, names: Iterable[str], layer: int, rows: Tensor,
        offsets: Tensor,
    ) -> Tensor:  # fmt: skip
        """Calls `run` with plain tensors in place of the module's parameters of these names."""
        own = self.own_tensors(module, names)
        if self.replicas is None:
            return run(own, rows, offsets[: len(self.own) + 1], self._own_ids)
        results: Tensor = self.replicas.run(run, own, self._own_ids, layer, rows, offsets)
        return results

    def end_layer(self, output: Tensor) -> Tensor:
        if self.replicas is not None:
            self.replicas.note_output(output)
        return self.data_parallel.average_after_backward(output)


def own_tensors(
    module: nn.Module, names: Iterable[str], sharded: ShardedExperts | None
) -> dict[str, Tensor]:
    """This rank's experts as plain tensors, with or without a mesh."""
    if sharded is not None:
        return sharded.own_tensors(module, names)
    return {name: getattr(module, name) for name in names}


def sharded_experts(model: nn.Module) -> list[ShardedExperts]:
    found = (vars(module).get(MARK) for module in model.modules())
    return list(dict.fromkeys(filter(None, found)))
