"""Rebalancing under a mesh: experts stay with their owners, and each pass copies the busy ones.

The copies travel by dispatch, whose backward pass returns their gradients to the owner. A rank's
slots in the exchange are its own experts, and then its copies.
"""

import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental.sym_node import DynamicInt

from .._checks import require_size
from .._step_gather import allgather
from .._torch_private import is_in_backward
from ..balance import planner
from ..balance.balancer import Balancer
from ..balance.first_plan import read_first_plan
from ..errors import ArgumentError
from ..group import Group
from .tensors import experts_per_rank

# From the experts' tensors by name, rows, offsets and the id of each expert, to the results.
RunExperts = Callable[[Mapping[str, Tensor], Tensor, Tensor, Tensor], Tensor]

_OPTIONS = {
    "spare_slots": None, "plan": None, "window": 100, "interval": None, "max_moved": None,
    "min_gain": 0.02, "decay": None, "installs_only": False, "groups": 1, "nodes": 1,
    "prefer": "none",
}  # fmt: skip
# They tune how `Rebalancer` moves weights for good, which does not happen here.
_UNUSED_OPTIONS = ("background", "staging_slots", "layers_at_once", "channel_bytes", "timeout")
# Above the tags of layers. One serves all, since a layer's own dispatch comes just before.
_COPY_TAG = 1 << 60
_PLAN_TAG_SHIFT = 25


@dataclass(frozen=True)
class _Placement:
    """One layer's plan, as this rank needs it. The tensors are int64, on the group's device."""

    has_copies: bool
    """On any rank."""
    slots: Tensor
    """By the plan's slots and identity experts, with a last entry for -1: the exchange's slots."""
    copied: Tensor
    """The experts of which this rank holds copies."""
    sent: Tensor
    """This rank's experts, counted from its first, once for each copy on another rank."""
    targets: Tensor
    """The exchange's slot for each of `sent`."""


class _RecordedPass:
    """Lives as long as a layer's output may still get a gradient."""


class Replicas:
    """Counts the load of a model's layers, plans their replicas, and runs them."""

    def __init__(
        self, options: Mapping[str, Any], ep: DeviceMesh, *, experts: int, layers: int,
        identity_experts: int = 0,
    ) -> None:  # fmt: skip
        if unknown := [name for name in options if name not in (*_OPTIONS, *_UNUSED_OPTIONS)]:
            raise ArgumentError(
                f"rebalance sets {unknown[0]}; under a mesh its options are {', '.join(_OPTIONS)}"
            )
        self._options = options = {**_OPTIONS, **options}
        self._ranks, self._rank = ep.size(), ep.get_local_rank()
        self._experts, self._layers, self._identity_experts = experts, layers, identity_experts
        self._owned = experts_per_rank(experts, ep)
        interval = options["window"] if options["interval"] is None else options["interval"]
        self._interval = require_size("interval", interval, 1)
        self._first_plan = self._plan_at_owners(options["spare_slots"])
        self._max_moved = options["max_moved"]
        if options["plan"] is not None:
            given = read_first_plan(options["plan"], experts, layers, self._ranks)
            self._first_plan = planner._as_plan(given, "plan", experts)
            if len(self._first_plan) != layers:
                raise ArgumentError(
                    f"plan has {len(self._first_plan)} layers; it must have {layers}"
                )
        if self._max_moved is None:
            # Each expert that leaves its owner is copied in every pass.
            self._max_moved = 0.0 if options["plan"] is None else 0.1
        # Options that the planner refuses should fail now, and not an interval later.
        self._replan(np.ones((layers, experts)))
        most_copies = -(-self._first_plan.shape[1] // self._ranks)
        self._local_slots = self._owned + most_copies
        self.slots = self._ranks * self._local_slots

    def _plan_at_owners(self, spare_slots: int | None) -> Any:
        ranks, owned = self._ranks, self._owned
        default = ranks if ranks > 1 else 0
        spare = default if spare_slots is None else require_size("spare_slots", spare_slots, 0)
        plan = np.full((self._layers, ranks * owned + spare), -1, np.int32)
        for rank, slots in enumerate(np.array_split(np.arange(plan.shape[1]), ranks)):
            own = range(self._experts)[rank * owned :][:owned]
            plan[:, slots[: len(own)]] = own
        return plan

    def attach(self, group: Group) -> None:
        """`group` has `self.slots` experts."""
        if group._options["window_bytes"] == 0:
            raise ArgumentError(
                "window_bytes is 0; rebalance under a mesh sends weights through it"
            )
        self.group = group
        self._start()

    def __getstate__(self) -> object:
        raise TypeError("a model with rebalance cannot be copied or pickled")

    def _start(self) -> None:
        """Also after a reset, when ranks may differ in their steps and plans."""
        group, options = self.group, self._options
        # The weights of a masked rank cannot be copied, and it would never report its load.
        self._replans = not (options["installs_only"] or group.masked_ranks())
        self._balancer = Balancer(
            self._experts, layers=self._layers, slots=self._first_plan.shape[1], rank=self._rank,
            ranks=self._ranks, nodes=options["nodes"], prefer=options["prefer"],
            identity_experts=self._identity_experts, window=options["window"],
            decay=0.95 if options["decay"] is None else options["decay"], device=group.device,
        )  # fmt: skip
        with torch.inference_mode(False):
            self._zero_cursors = torch.zeros(self._experts, dtype=torch.int32, device=group.device)
        self._steps, self._last_layer = 0, -1
        self._recorded: weakref.WeakSet[_RecordedPass] = weakref.WeakSet()
        # By layer, while the ranks know that no weight changes. Otherwise None.
        self.kept_copies: dict[int, dict[str, Tensor]] | None = None
        self._switch(self._first_plan)
        self._resets = group._resets

    def _switch(self, plan: Any) -> None:
        # A rank that fails on the way matches no other.
        self._plan_tag = (1 + self._rank) << _PLAN_TAG_SHIFT
        self._balancer.stage(plan)
        self._balancer.switch()
        self.plan = plan
        self._placements = [self._place(row) for row in plan]
        if self.kept_copies:
            self.kept_copies.clear()
        self._plan_tag = zlib.crc32(plan.tobytes()) << _PLAN_TAG_SHIFT

    def _place(self, row: Any) -> _Placement:
        owned, masked = self._owned, self.group.masked_ranks()
        slots: list[int] = []
        copies: dict[tuple[int, int], int] = {}  # by rank and expert
        for rank, experts in enumerate(np.array_split(row, self._ranks)):
            first = len(copies)
            for expert in experts.tolist():
                owner, place = divmod(expert, owned)
                if expert < 0:
                    slots.append(-1)
                elif owner == rank or masked:
                    slots.append(owner * self._local_slots + place)
                else:
                    free = rank * self._local_slots + owned + len(copies) - first
                    slots.append(copies.setdefault((rank, expert), free))
        slots += [*range(self.slots, self.slots + self._identity_experts), -1]
        sent = {key: slot for key, slot in copies.items() if key[1] // owned == self._rank}
        lists = (
            slots,
            [expert for rank, expert in copies if rank == self._rank],
            [expert % owned for _, expert in sent],
            list(sent.values()),
        )
        with torch.inference_mode(False):
            tables = [torch.tensor(x, dtype=torch.int64, device=self.group.device) for x in lists]
        return _Placement(bool(copies), *tables)

    def _replan(self, loads: Any) -> Any:
        """Each plan starts from the first, so that copies do not add up over time."""
        options, first = self._options, self._first_plan
        found = planner.plan(
            loads, first.shape[1], self._ranks, groups=options["groups"], nodes=options["nodes"],
            previous=first, max_moved=self._max_moved,
        )  # fmt: skip
        before = np.asarray(planner.measure(loads, first, self._ranks).balance)
        gains = np.asarray(found.balance) < before * (1 - options["min_gain"])
        return np.where(gains[:, None], found.slot_to_expert, first).astype(np.int32)

    def _end_step(self) -> None:
        self._balancer.end_step()
        self._steps += 1
        if not self._replans or self._steps < self._interval:
            return
        group, loads = self.group, self._balancer.loads()
        own = loads.window if self._options["decay"] is None else loads.decayed
        report = np.append(own, len(self._recorded)).astype(np.float32)
        # Not over the process group, which the caller may be using while a thread serves.
        gathered = np.frombuffer(allgather(group, "sum the loads", report.tobytes()), np.float32)
        summed = gathered.reshape(self._ranks, -1).sum(0, dtype=np.float64)
        # Activation checkpointing recomputes a pass, which must find the plan that it had.
        if summed[-1] == 0:
            self._steps = 0
            self._switch(self._replan(summed[:-1].reshape(own.shape)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin_layer(self, layer: int, tag: int) -> int:
        """Gives the layer's tag under the plan in force. Collective at the start of a pass."""
        if self.group.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "rebalance under a mesh waits on the host, so a CUDA graph cannot capture it; "
                "use a process group in place of the mesh"
            )
        if self._resets != self.group._resets:
            self._start()
        if not is_in_backward():
            if layer <= self._last_layer:
                self._end_step()
            self._last_layer = layer
        return DynamicInt(tag + self._plan_tag)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def route(self, ids: Tensor, layer: int, counted: Tensor | None) -> Tensor:
        """Gives the exchange's slots."""
        if not is_in_backward():
            self._balancer.count(ids if counted is None else ids.where(counted[:, None], -1), layer)
        # Round-robin cursors start from 0, so a recomputed pass chooses alike whenever it comes.
        slots = self._balancer.route(ids, layer, pin=self._zero_cursors, repeat=True)
        table = self._placements[layer].slots
        # An id out of range stays so, for dispatch to report.
        known = (slots >= -1) & (slots < len(table) - 1)
        return table[slots.where(known, -1)].where(known, self.slots + self._identity_experts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self, run: RunExperts, own: Mapping[str, Tensor], own_ids: Tensor, layer: int,
        rows: Tensor, offsets: Tensor,
    ) -> Tensor:  # fmt: skip
        """Fetches this rank's copies, and runs them and its own experts. Collective."""
        placement, own_offsets = self._placements[layer], offsets[: len(own_ids) + 1]
        if not placement.has_copies:
            return run(own, rows, own_offsets, own_ids)
        kept = {} if self.kept_copies is None else self.kept_copies
        if layer not in kept:
            kept[layer] = {name: self._copy(weight, placement) for name, weight in own.items()}
        # A rank without copies takes the same path, so that all backward passes are alike.
        first = int(offsets[self._owned])
        own_rows, other_rows = rows.split([first, len(rows) - first])
        other_offsets = offsets[self._owned :][: len(placement.copied) + 1] - first
        return torch.cat([
            run(own, own_rows, own_offsets, own_ids),
            run(kept[layer], other_rows, other_offsets, placement.copied),
        ])  # fmt: skip

    def _copy(self, own: Tensor, placement: _Placement) -> Tensor:
        if own.dtype == torch.float8_e4m3fn:  # for which torch lacks some kernels
            return self._copy(own.view(torch.uint8), placement).view(own.dtype)
        group, size = self.group, own.shape[1:].numel()
        columns = group.hidden * group.dtype.itemsize // own.itemsize
        rows = -(-size // columns)
        sent = own.flatten(1)[placement.sent]
        if size % columns:
            sent = torch.nn.functional.pad(sent, (0, rows * columns - size))
        targets = placement.targets[:, None].expand(-1, rows).reshape(-1, 1)
        count = len(placement.copied)
        received, _ = group.dispatch(
            sent.view(-1, columns), targets, capacity=count * rows, tag=_COPY_TAG
        )
        # Without the padding, so that copies take the same products as their originals.
        copies = received.view(count, rows * columns)[:, :size].contiguous()
        return copies.view(count, *own.shape[1:])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_output(self, output: Tensor) -> None:
        if output.requires_grad and not is_in_backward():
            recorded, this = self._recorded, _RecordedPass()
            recorded.add(this)
            output.register_hook(lambda gradient: recorded.discard(this))
