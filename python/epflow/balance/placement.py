"""Which experts a rebalanced module's slots hold, and the record of that in its state dict."""

import torch
from torch import Tensor, nn

from ..errors import MESH_ADVICE, ArgumentError
from ..group import Group

# On a module that is rebalanced: its `LiveLayers`, and its index there.
MARK = "_epflow_live"
# A state dict's entry for the experts in this rank's slots.
SLOTS_KEY = "slot_experts"


def plan_of(module: nn.Module) -> Tensor | None:
    """The expert in each slot of all ranks, or None for a module that is not rebalanced."""
    if not hasattr(module, MARK):
        return None
    live, layer = getattr(module, MARK)
    if live.rebalancer.device.type == "cuda":
        torch.cuda.current_stream(live.rebalancer.device).synchronize()
    plan: Tensor = live.rebalancer.plan()[layer]
    return plan


def own_part(whole: Tensor, group: Group) -> Tensor:
    return whole.narrow(0, group.first_expert, group.local_experts)


def first_slots(plan: Tensor) -> Tensor:
    """[E]: each expert's first slot."""
    experts = torch.arange(int(plan.max()) + 1, device="cpu")
    return (plan == experts[:, None]).byte().argmax(1)


def is_first_slot(plan: Tensor) -> Tensor:
    return torch.zeros_like(plan, dtype=torch.bool).index_fill(0, first_slots(plan), True)


def fill_slots(whole: Tensor, experts: Tensor) -> Tensor:
    """Takes `experts` from `whole`. A staging slot gets a copy of any, which nothing reads."""
    if whole.dtype == torch.float8_e4m3fn:  # for which torch lacks some kernels
        return fill_slots(whole.view(torch.uint8), experts).view(whole.dtype)
    return whole.index_select(0, experts.clamp(min=0).to(whole.device))


def _own_experts(module: nn.Module) -> Tensor:
    rebalancer, plan = getattr(module, MARK)[0].rebalancer, plan_of(module)
    assert plan is not None
    return plan.narrow(0, rebalancer.first_slot, rebalancer.local_slots)


def save_slots(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    state[prefix + SLOTS_KEY] = _own_experts(module).clone()


def check_slots(module: nn.Module, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
    if not any(prefix + name in state for name, _ in module.named_parameters(recurse=False)):
        return
    saved = state.pop(prefix + SLOTS_KEY, None)
    if getattr(module, MARK)[0].is_started:
        raise ArgumentError(
            "weights are being moved in the background; load with epflow.load_full_state_dict"
        )
    if saved is None or saved.tolist() != _own_experts(module).tolist():
        raise ArgumentError(
            f"the state dict's {prefix}{SLOTS_KEY} is missing, or names other experts than this "
            "rank's slots hold; pass the plan that it was saved under as rebalance's "
            f"resumed_plan, load all experts with epflow.load_full_state_dict, or {MESH_ADVICE}"
        )
    getattr(module, MARK)[0].note_load()
