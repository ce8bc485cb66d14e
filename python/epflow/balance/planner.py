"""The planner, on NumPy arrays or tensors.

Results are CPU tensors if the loads were a tensor, and NumPy arrays otherwise. *Balance* is the
heaviest live rank's load over the mean, so 1 is perfect.
"""

import math
import numbers
import operator
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import ArgumentError

MAX_EXPERTS, MAX_SLOTS, MAX_RANKS = _native.planner_limits()
# A Hopper GPU reads an expert in the time that it multiplies about this many rows by it.
WEIGHT_ROWS = 144

Array: TypeAlias = Any  # a NumPy array or a tensor; as an argument, nested lists too
Floats: TypeAlias = NDArray[np.float64]
Ids: TypeAlias = NDArray[np.int64]


class GroupsIgnoredWarning(UserWarning):
    """The plan is valid, but does not keep each group of experts on one node."""


@dataclass(frozen=True, eq=False)
class Plan:
    slot_to_expert: Array
    """[layers, slots], int64. A dead rank's slots hold -1."""
    replicas: Array
    """[layers, experts], int64: how many slots hold each expert."""
    balance: Array
    """[layers], under the loads that were planned for."""
    bound: Array
    """[layers]: no plan under the same group constraint has a lower balance."""
    moved: Array
    """[layers], int64: live slots that differ from `previous`; without one, all of them."""
    grouped: Array
    """[layers], bool: whether groups were kept on nodes."""

    def expert_to_slots(self) -> Array:
        """[layers, experts, most replicas], int64: each expert's slots, padded with -1."""
        plan, replicas = np.asarray(self.slot_to_expert), np.asarray(self.replicas)
        layers, slots = plan.shape
        by_expert = np.argsort(plan, axis=1, kind="stable")  # empty slots come first
        starts = slots - np.cumsum(replicas[:, ::-1], axis=1)[:, ::-1]
        nth = np.arange(replicas.max(initial=0))
        places = np.minimum(starts[..., None] + nth, slots - 1)
        table = by_expert[np.arange(layers)[:, None, None], places]
        return _like(self.slot_to_expert, np.where(nth < replicas[..., None], table, -1))


@dataclass(frozen=True, eq=False)
class Measurement:
    balance: Array
    """[layers]; infinite where an expert has no live replica."""
    rank_loads: Array
    """[layers, ranks], in the unit of the loads; with `decode_rows`, of reading an expert."""


def plan(
    loads: Array,
    slots: int,
    ranks: int,
    *,
    groups: int = 1,
    nodes: int = 1,
    previous: Array | Plan | None = None,
    max_moved: float | None = None,
    dead_ranks: Iterable[int] = (),
    decode_rows: int = 0,
    weight_rows: int = WEIGHT_ROWS,
) -> Plan:
    """Chooses each expert's replicas and their slots, for `loads` [layers, experts].

    Ranks own contiguous runs of slots; the first `slots % ranks` own one more. With several
    `groups` and `nodes`, each group's replicas stay on one node; where they cannot, a
    GroupsIgnoredWarning says so.

    `previous` [layers, slots] is the plan in force. An expert that stays on a rank keeps its slot,
    and at most the share `max_moved` of each layer's slots changes. That limit yields only to
    filling empty slots and restoring experts without a live replica. `dead_ranks` lists the
    numbers of ranks that must stay empty.

    With `decode_rows`, the choices (tokens times top-k) of all ranks in a decode step, it levels
    the ranks' expected times in such a step, not their rows. An expert takes as long as
    `weight_rows` rows if it gets any, or else as long as its rows if they are more.
    """
    table = _as_loads(loads)
    layers, experts = table.shape
    slots = _as_count(slots, "slots", MAX_SLOTS)
    old = None if previous is None else _as_plan(previous, "previous", experts)
    if max_moved is not None and old is None:
        raise ArgumentError("max_moved needs a previous plan to count the moves from")
    limit = None if max_moved is None else _slots_in_share(max_moved, slots)
    dead = _as_mask(dead_ranks, ranks)

    ids = np.empty((layers, slots), np.int32)
    balance, bound = np.empty(layers), np.empty(layers)
    moved, grouped = np.empty(layers, np.int32), np.empty(layers, np.uint8)
    _native.plan(
        table, dead_ranks=dead, groups=groups, nodes=nodes, previous=old, max_moved=limit,
        slot_to_expert=ids, balance=balance, bound=bound, moved=moved, grouped=grouped,
        decode_rows=decode_rows, weight_rows=weight_rows,
    )  # fmt: skip
    if groups > 1 and nodes > 1 and not grouped.all():
        _warn_of_groups(groups, nodes, layers - np.count_nonzero(grouped), layers)

    cells = np.arange(layers)[:, None] * experts + ids
    replicas = np.bincount(cells[ids >= 0], minlength=table.size).reshape(table.shape)
    return Plan(
        slot_to_expert=_like(loads, ids.astype(np.int64)),
        replicas=_like(loads, replicas),
        balance=_like(loads, balance),
        bound=_like(loads, bound),
        moved=_like(loads, moved.astype(np.int64)),
        grouped=_like(loads, grouped.astype(bool)),
    )


def measure(
    loads: Array,
    slot_to_expert: Array | Plan,
    ranks: int,
    *,
    dead_ranks: Iterable[int] = (),
    decode_rows: int = 0,
    weight_rows: int = WEIGHT_ROWS,
) -> Measurement:
    """Measures any plan under `loads`, such as the one in force, to see what a new one gains."""
    table = _as_loads(loads)
    ids = _as_plan(slot_to_expert, "slot_to_expert", table.shape[1])
    dead = _as_mask(dead_ranks, ranks)
    balance, rank_loads = np.empty(len(table)), np.empty((len(table), len(dead)))
    _native.measure_plan(table, dead, ids, decode_rows, weight_rows, balance, rank_loads)
    return Measurement(_like(loads, balance), _like(loads, rank_loads))


def rebalance_experts(
    weight: Array,
    num_replicas: int,
    num_groups: int | None,
    num_nodes: int,
    num_gpus: int,
    old_global_expert_indices: Array | None = None,
    *,
    enable_hierarchical: bool = True,
) -> tuple[Array, Array, Array]:
    """A drop-in for EPLB's function of this name, and for vLLM's and SGLang's forms of it.

    Gives the expert in each slot [layers, slots], each expert's slots [layers, experts, most
    replicas] padded with -1, and its number of replicas [layers, experts], all int64.

    `old_global_expert_indices` is the plan in force, which may have another number of ranks.
    Without `enable_hierarchical`, groups are not kept on nodes.
    """
    require_equal_ranks(num_replicas, num_gpus, "num_replicas", "num_gpus")
    previous = old_global_expert_indices
    if isinstance(previous, bool):  # SGLang's sixth argument
        enable_hierarchical = previous
        previous = None
    if previous is not None:
        previous = _resized(previous, num_replicas, num_replicas // num_gpus)
    if not enable_hierarchical or num_groups is None:
        num_groups = num_nodes = 1
    made = plan(
        weight, num_replicas, num_gpus, groups=num_groups, nodes=num_nodes, previous=previous
    )
    return made.slot_to_expert, made.expert_to_slots(), made.replicas


def _resized(previous: Array | Plan, slots: int, local_slots: int) -> NDArray[np.int32] | None:
    """Engines add and remove their last ranks. If the ranks' size changed, nothing carries over."""
    table = _as_plan(previous, "the previous plan", MAX_EXPERTS)
    if table.shape[1] % local_slots:
        return None
    added = max(slots - table.shape[1], 0)
    return np.pad(table[:, :slots], ((0, 0), (0, added)), constant_values=-1)


def require_equal_ranks(slots: int, ranks: int, slots_name: str, ranks_name: str) -> None:
    """Other engines give every rank the same number of slots."""
    if _as_count(slots, slots_name, MAX_SLOTS) % _as_count(ranks, ranks_name, MAX_RANKS):
        raise ArgumentError(
            f"{slots_name} is {slots}; it must be a multiple of {ranks_name}, {ranks}, "
            f"such as {math.ceil(slots / ranks) * ranks}"
        )


def _warn_of_groups(groups: int, nodes: int, ungrouped: int, layers: int) -> None:
    cause = (
        f"{nodes} nodes do not divide {groups} groups"
        if groups % nodes
        else "too few live slots, or too few moves allowed"
    )
    message = f"{ungrouped} of {layers} layers were planned without keeping groups on nodes"
    warnings.warn(f"{message}: {cause}", GroupsIgnoredWarning, stacklevel=3)


def _is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _like(model: Array, array: NDArray[Any]) -> Array:
    return sys.modules["torch"].from_numpy(array) if _is_tensor(model) else array


def _as_table(array: Array, name: str, columns: str) -> NDArray[Any]:
    if _is_tensor(array):
        array = array.detach().cpu()
        array = (array.double() if array.is_floating_point() else array).numpy()
    try:
        table = np.asarray(array)
    except ValueError as error:
        raise ArgumentError(f"{name} must be [layers, {columns}]: {error}") from None
    if table.dtype.kind not in "iuf":
        raise TypeError(f"{name} has dtype {table.dtype}; it must hold real numbers")
    if table.ndim != 2:
        raise ArgumentError(f"{name} is {list(table.shape)}; it must be [layers, {columns}]")
    return table


def _as_loads(loads: Array) -> Floats:
    return np.require(_as_table(loads, "loads", "experts"), np.float64, ("C", "A"))


def _as_plan(array: Array | Plan, name: str, experts: int) -> NDArray[np.int32]:
    table = _as_table(array.slot_to_expert if isinstance(array, Plan) else array, name, "slots")
    if table.dtype.kind == "f":
        raise TypeError(f"{name} holds floating-point numbers; expert ids must be integers")
    # Checked here too, because narrowing could turn a bad id into a good one.
    bad = np.argwhere((table < -1) | (table >= experts))
    if len(bad):
        layer, slot = bad[0]
        raise ArgumentError(
            f"{name} holds expert {table[layer, slot]} in layer {layer}, slot {slot}; "
            f"ids must be from 0 to {experts - 1}, or -1 for an empty slot"
        )
    return np.require(table, np.int32, ("C", "A"))


def _as_integer(value: int, name: str) -> int:
    try:
        # A mask given for a list of ranks must not be read as ranks 0 and 1.
        if "bool" not in str(getattr(value, "dtype", type(value))):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; it must be an integer")


def _as_count(value: int, name: str, most: int) -> int:
    count = _as_integer(value, name)
    if not 1 <= count <= most:
        raise ArgumentError(f"{name} is {count}; it must be from 1 to {most}")
    return count


def _as_mask(dead_ranks: Iterable[int], ranks: int) -> NDArray[np.uint8]:
    dead = np.zeros(_as_count(ranks, "ranks", MAX_RANKS), np.uint8)
    for entry in dead_ranks:
        rank = _as_integer(entry, "an entry of dead_ranks")
        if not 0 <= rank < ranks:
            raise ArgumentError(f"dead_ranks holds {rank}; ranks are from 0 to {ranks - 1}")
        dead[rank] = 1
    return dead


def _slots_in_share(share: float, slots: int) -> int:
    if not isinstance(share, numbers.Real):
        raise TypeError(f"max_moved is {share!r}; it must be a number")
    if not 0 <= float(share) <= 1:
        raise ArgumentError(f"max_moved is {share}; it is a share of the slots, from 0 to 1")
    return math.floor(float(share) * slots + 1e-9)  # 0.29 * 100 falls just short of 29
