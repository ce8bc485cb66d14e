"""What `epflow plan` works out about a recording, for its summary and its report."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from .formats.loads import Loads
from .formats.plans import plan_in_order
from .planner import MAX_SLOTS, Floats, GroupsIgnoredWarning, Ids, Measurement, Plan, measure, plan

_MOST_SWEPT_LAYERS = 128
_SWEPT_STEPS = (0, 1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Deployment:
    slots: int
    ranks: int
    groups: int
    nodes: int


@dataclass(frozen=True, eq=False)
class Study:
    """Arrays have one row for each of `layers`, the MoE layers, except for `full_plan`."""

    deployment: Deployment
    layers: Ids
    loads: Floats
    has_previous: bool
    before: Measurement
    after: Measurement
    plan: Plan
    full_plan: Ids
    notes: list[str]

    @property
    def baseline(self) -> str:
        return "the previous plan" if self.has_previous else "experts in order, no spare slots"

    @property
    def moves(self) -> str:
        moved, total = int(self.plan.moved.sum()), self.plan.slot_to_expert.size
        return f"{moved} of {total} ({moved / total:.1%})"

    @property
    def shape(self) -> str:
        deployment, experts = self.deployment, self.loads.shape[1]
        text = f"{len(self.layers)} MoE layer{'s' * (len(self.layers) > 1)} of {experts} experts; "
        text += f"{deployment.slots} slots ({deployment.slots - experts} spare) "
        text += f"on {deployment.ranks} ranks"
        if self.plan.grouped.all():
            text += f"; {deployment.groups} groups kept on {deployment.nodes} nodes"
        return text


@dataclass(frozen=True)
class Sweep:
    """The mean balance of fresh plans with each number of slots."""

    slots: list[int]
    layers: int
    free: list[float]
    grouped: list[float] | None


def make_study(
    recording: Loads, deployment: Deployment, previous: Ids | None, max_moved: float | None
) -> Study:
    layers = recording.moe_layers
    loads, experts = recording.table[layers], recording.table.shape[1]
    old = None if previous is None else previous[layers]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GroupsIgnoredWarning)
        made = plan(
            loads,
            deployment.slots,
            deployment.ranks,
            groups=deployment.groups,
            nodes=deployment.nodes,
            previous=old,
            max_moved=max_moved,
        )
    if previous is None:
        old = plan_in_order(len(layers), max(experts, deployment.ranks), experts)
        full_plan = plan_in_order(len(recording.table), deployment.slots, experts)
    else:
        full_plan = previous.copy()
    full_plan[layers] = made.slot_to_expert
    return Study(
        deployment=deployment,
        layers=layers,
        loads=loads,
        has_previous=previous is not None,
        before=measure(loads, old, deployment.ranks),
        after=measure(loads, made, deployment.ranks),
        plan=made,
        full_plan=full_plan,
        notes=recording.notes + [str(warning.message) for warning in caught],
    )


def sweep_spare_slots(study: Study) -> Sweep:
    """From the fewest slots that the ranks can share equally, to about twice the experts."""
    deployment, experts = study.deployment, study.loads.shape[1]
    fewest = math.ceil(experts / deployment.ranks) * deployment.ranks
    step = deployment.ranks * max(1, experts // (16 * deployment.ranks))
    most = min(max(2 * experts, fewest + 2 * step), MAX_SLOTS)
    tried = {fewest + extra * step for extra in _SWEPT_STEPS}
    slots = sorted({count for count in tried if count <= most} | {deployment.slots})
    loads = study.loads[:: math.ceil(len(study.loads) / _MOST_SWEPT_LAYERS)]

    def balances(groups: int, nodes: int) -> list[float]:
        plans = (
            plan(loads, count, deployment.ranks, groups=groups, nodes=nodes) for count in slots
        )
        return [float(np.mean(made.balance)) for made in plans]

    grouped = balances(deployment.groups, deployment.nodes) if study.plan.grouped.any() else None
    return Sweep(slots, len(loads), balances(1, 1), grouped)
