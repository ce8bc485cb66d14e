"""What `epflow plan` works out about a recording, for its summary and its report."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from .. import _native
from .formats.loads import Loads
from .formats.plans import plan_in_order
from .planner import (
    MAX_SLOTS,
    WEIGHT_ROWS,
    Floats,
    GroupsIgnoredWarning,
    Ids,
    Measurement,
    Plan,
    measure,
    plan,
)

_MOST_SWEPT_LAYERS = 128
_MOST_SIMULATED_LAYERS = 16
_MOST_SIMULATED_ROWS = 1 << 20
_SWEPT_STEPS = (0, 1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Deployment:
    slots: int
    ranks: int
    groups: int
    nodes: int
    decode_rows: int = 0
    """Of the decode step that is planned for; 0 plans for rows."""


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
        if deployment.decode_rows:
            text += f"; planned for decode steps of {deployment.decode_rows} choices"
        return text


@dataclass(frozen=True)
class Sweep:
    """The mean balance of fresh plans with each number of slots."""

    slots: list[int]
    layers: int
    free: list[float]
    grouped: list[float] | None
    decode_rows: int
    shared: list[float]
    """In random decode steps of `decode_rows` choices, under the shared rule."""
    round_robin: list[float]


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
            decode_rows=deployment.decode_rows,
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
        before=measure(loads, old, deployment.ranks, decode_rows=deployment.decode_rows),
        after=measure(loads, made, deployment.ranks, decode_rows=deployment.decode_rows),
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

    ranks, planned_rows = deployment.ranks, deployment.decode_rows

    def plans(groups: int, nodes: int) -> list[Plan]:
        return [
            plan(loads, count, ranks, groups=groups, nodes=nodes, decode_rows=planned_rows)
            for count in slots
        ]

    def balances(made: list[Plan]) -> list[float]:
        return [float(np.mean(measure(loads, each, ranks).balance)) for each in made]

    free = plans(1, 1)
    grouped = plans(deployment.groups, deployment.nodes) if study.plan.grouped.any() else None
    # Two rows an expert is a batch at which the choice of replicas matters most.
    decode_rows = min(planned_rows or 2 * experts, _MOST_SIMULATED_ROWS)
    decode = [_simulate_decode(loads, each, ranks, decode_rows) for each in grouped or free]
    return Sweep(
        slots, len(loads), balances(free), balances(grouped) if grouped else None, decode_rows,
        [shared for shared, _ in decode], [round_robin for _, round_robin in decode],
    )  # fmt: skip


def _simulate_decode(loads: Floats, made: Plan, ranks: int, rows: int) -> tuple[float, float]:
    """The mean balance under the shared rule, and under round robin."""
    every = math.ceil(len(loads) / _MOST_SIMULATED_LAYERS)
    sample = np.ascontiguousarray(loads[::every], np.float64)
    ids = np.ascontiguousarray(made.slot_to_expert[::every], np.int32)
    results = np.empty((len(sample), 2))
    _native.simulate_decode(sample, np.zeros(ranks, np.uint8), ids, rows, WEIGHT_ROWS, results)
    shared, round_robin = results.mean(axis=0).tolist()
    return shared, round_robin
