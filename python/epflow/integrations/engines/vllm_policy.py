"""The planner as an EPLB policy. vLLM pickles it by name for a process that loads no plug-ins."""

from torch import Tensor
from vllm.distributed.eplb.policy import AbstractEplbPolicy, EplbStats

from ...balance import rebalance_experts


class EpflowPolicy(AbstractEplbPolicy):
    def rebalance_experts(
        self, stats: EplbStats, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        slot_to_expert: Tensor = rebalance_experts(
            stats.global_expert_load_window,
            stats.num_replicas,
            stats.num_groups or None,
            stats.num_nodes,
            stats.num_gpus,
            old_global_expert_indices,
        )[0]
        return slot_to_expert
