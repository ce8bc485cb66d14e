"""Where epflow hooks into SGLang: the function through which all of its balancers are called."""

from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any

from ...balance import plan
from .plugin import Change, HookError, Plugin, find, find_call

if TYPE_CHECKING:
    from torch import Tensor

_ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"
_HOOKS = "sglang.srt.plugins.hook_registry"
_ELASTIC = "elasticity_aware"
_REPLACED = ("deepseek", "deepseek_vec", _ELASTIC)
_GROUPED = "_hierarchical"


def _rebalance_experts(
    original: Callable[..., Any], tokens_per_expert: "Tensor", num_physical_experts: int,
    num_local_physical_experts: int, num_groups: int | None, num_nodes: int, algorithm: Enum,
) -> Any:  # fmt: skip
    family = algorithm.name.removesuffix(_GROUPED)
    ranks = num_physical_experts // num_local_physical_experts
    try:
        if family not in _REPLACED:
            raise HookError("it is new to the plug-in")
        dead = _dead_ranks(ranks) if family == _ELASTIC else []
    except HookError as error:
        PLUGIN.log.warning("epflow leaves the algorithm %s to SGLang: %s", algorithm.name, error)
        return original(
            tokens_per_expert, num_physical_experts, num_local_physical_experts, num_groups,
            num_nodes, algorithm,
        )  # fmt: skip
    # As in SGLang, groups are given up once a rank is dead.
    grouped = algorithm.name.endswith(_GROUPED) and not dead
    made = plan(
        tokens_per_expert.sum(dim=0),
        num_physical_experts,
        ranks,
        groups=(num_groups or 1) if grouped else 1,
        nodes=num_nodes,
        dead_ranks=dead,
    )
    # SGLang indexes with every entry, so a dead rank's slots name expert 0, as its own plans do.
    return made.slot_to_expert.clamp(min=0), made.expert_to_slots(), made.replicas


def _dead_ranks(ranks: int) -> list[int]:
    """Looked up only here, as SGLang does, because the module brings in much of the server."""
    state = find("sglang.srt.elastic_ep.elastic_ep:ElasticEPStateManager.instance")()
    # The state also has entries for ranks that may join later.
    active = [] if state is None else state.active_ranks[:ranks].tolist()
    return [rank for rank, lives in enumerate(active) if not lives]


def _planner() -> Change:
    find_call(
        f"{_ALGORITHMS}:rebalance_experts",
        "tokens_per_expert num_physical_experts num_local_physical_experts num_groups num_nodes "
        "algorithm",
    )
    find(f"{_ALGORITHMS}:EplbAlgorithm.deepseek{_GROUPED}", Enum)
    register, around = find(f"{_HOOKS}:HookRegistry.register"), find(f"{_HOOKS}:HookType.AROUND")
    return lambda: register(f"{_ALGORITHMS}.rebalance_experts", _rebalance_experts, around)


PLUGIN = Plugin("sglang", "1.0", {"planner": _planner})
