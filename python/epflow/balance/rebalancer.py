"""Plans that follow the load while steps run."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._checks import require_size, require_tensors
from .._deadline import Deadline
from .._store_gather import RESET
from ..bootstrap import Peers, allgather_for, allgather_for_creation, resolve_device, to_bootstrap
from ..errors import ArgumentError
from .balancer import Preference, Router
from .first_plan import read_first_plan
from .planner import WEIGHT_ROWS, Array, Plan, _as_mask, _as_plan, _slots_in_share

Source = Literal["peers", "host", "caller"]
# For each layer, the tensors that its experts consist of. Dimension 0 counts experts or slots.
ByLayer: TypeAlias = Sequence[Sequence[Tensor]]
_AllGather: TypeAlias = Callable[[bytes], bytes]


class Move(NamedTuple):
    """Slots count from 0 on each rank. The source is -1 for an expert without a live replica."""

    layer: int
    expert: int
    from_rank: int
    from_slot: int
    to_rank: int
    to_slot: int


@dataclass(frozen=True)
class RebalancerState:
    """The fields of epf_rebalancer_state."""

    steps: int
    reported_steps: int
    sweeps: int
    rounds: int
    moved_slots: int
    kept_layers: int
    balance_found: float
    balance_planned: float
    running: bool
    migrating: bool
    install_pending: bool


def _as_rows(tensor: Tensor, name: str, rows: int) -> Tensor:
    """Views each expert's elements as a row, in the order in which they lie."""
    require_tensors(**{name: tensor})
    if tensor.shape[:1] != (rows,) or tensor.numel() == 0:
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; it must be [{rows}, ...]")
    inner = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    ordered = tensor.detach().permute(0, *inner)
    if not ordered[0].is_contiguous():
        raise ArgumentError(
            f"{name} has strides {list(tensor.stride())}; each expert must lie in one piece"
        )
    return ordered.as_strided((rows, ordered[0].numel()), (ordered.stride(0), 1))


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    sizes, steps = tensor.shape[1:], tensor.stride()[1:]
    return tensor.dtype, sizes, [step for size, step in zip(sizes, steps, strict=True) if size > 1]


class Rebalancer(Router):
    """A balancer that plans, moves weights and switches plans by itself. See docs/rebalancing.md.

    Attributes:
        slots: With the staging slots.
        first_slot, local_slots: This rank's first slot, and how many it has.
        report: One routing of each step passes it as its `statistics`.
    """

    def __init__(
        self,
        process_group: Peers = None,
        *,
        experts: int,
        layers: int = 1,
        spare_slots: int | None = None,
        staging_slots: int = 1,
        plan: Array | Plan | None = None,
        resumed_plan: Array | None = None,
        source: Source = "peers",
        window: int = 100,
        interval: int | None = None,
        max_moved: float | None = None,
        min_gain: float = 0.02,
        layers_at_once: int = 4,
        decay: float | None = None,
        installs_only: bool = False,
        decode_rows: int = 0,
        weight_rows: int = WEIGHT_ROWS,
        groups: int = 1,
        nodes: int = 1,
        ranks_alike: int = 1,
        prefer: Preference = "none",
        identity_experts: int = 0,
        handle_steps: int = 0,
        channel_bytes: int = 16 << 20,
        device: torch.device | str | int | None = None,
        timeout: float = 100.0,
    ) -> None:
        """Collective. The other arguments are those of `Balancer` and epf_rebalancer_config.

        Args:
            spare_slots: Slots for replicas, over all ranks. None: what `plan` has, or else one a
                rank if there are several.
            staging_slots: More slots on each rank, into which arriving experts are copied.
            plan: The first plan, [layers, experts + spare_slots], or the path of a file that
                `epflow plan` wrote.
            resumed_plan: In its place, what `plan()` gave for the same sizes.
            source: Weights come from "peers", from the "host" copy, or from the "caller".
            interval: Counted steps from one sweep over the layers to the next. None: the window.
            max_moved: The share of a layer's slots that a sweep may rewrite. None: a tenth, but at
                least one slot a rank.
            min_gain: The least share of the heaviest rank's load that a new plan must take off.
            decay: Plans from the load that decays by this at each step, not from the window.
            decode_rows: Plans for decode steps with this many choices of all ranks, as in `plan`.
            timeout: The deadline of each wait, in seconds. Unless it is below the default, ranks
                have at least 30 minutes to come to a collective call.
        """
        device = resolve_device(device)
        self._peers = peers = to_bootstrap(process_group, device)
        self.rank, self.ranks = peers.rank, peers.ranks
        experts = require_size("experts", experts, 1)
        plan = read_first_plan(plan, experts, layers, peers.ranks)
        first = None if plan is None else _as_plan(plan, "plan", experts)
        resumed = None if resumed_plan is None else _as_plan(resumed_plan, "resumed_plan", experts)
        if spare_slots is not None:
            slots = experts + require_size("spare_slots", spare_slots, 0)
            if first is not None and first.shape[1] != slots:
                raise ArgumentError(
                    f"plan has {first.shape[1]} slots a layer, but {experts} experts and "
                    f"{spare_slots} spare_slots make {slots}; leave spare_slots out"
                )
        elif first is not None:
            slots = first.shape[1]
        else:
            slots = experts + (peers.ranks if peers.ranks > 1 else 0)
        limit = None if max_moved is None else max(_slots_in_share(max_moved, slots), 1)
        deadline = Deadline(timeout)
        allgather = allgather_for_creation(peers, "create the rebalancer", deadline)
        native, all_slots, self.first_slot, self.local_slots = _native.rebalancer_create(
            peers.rank, peers.ranks, allgather, backend=device.type, device=device.index or 0,
            layers=layers, experts=experts, identity_experts=identity_experts, slots=slots,
            nodes=nodes, ranks_alike=ranks_alike, prefer=prefer, window=window,
            decay=0.95 if decay is None else decay, decayed=decay is not None, plan=first,
            resumed_plan=resumed, staging_slots=staging_slots, groups=groups, source=source,
            interval=window if interval is None else interval, layers_at_once=layers_at_once,
            max_moved=limit, min_gain=min_gain, installs_only=installs_only,
            handle_steps=handle_steps, channel_bytes=channel_bytes, timeout=timeout,
            decode_rows=decode_rows, weight_rows=weight_rows,
        )  # fmt: skip
        super().__init__(native, device, layers, experts, all_slots)
        self._deadline = deadline
        self.has_replicas = slots > experts
        self.report = self._view(_native.rebalancer_report(native))

    def close(self) -> None:
        """Ends the thread at once, and frees the rest as `Balancer.close` does."""
        super().close()
        self.report = torch.empty_like(self.report)

    def plan(self) -> Tensor:
        """The plan in force, int64 [layers, slots] on the CPU. Staging slots hold -1."""
        plan = np.empty((self.layers, self.slots), np.int32)
        _native.rebalancer_plan(self._native, plan)
        return torch.from_numpy(plan).long()

    def _list(
        self, tensors: ByLayer, host: ByLayer | None, as_bytes: bool
    ) -> list[tuple[int, Tensor, Tensor | None]]:
        if len(tensors) != self.layers or any(isinstance(each, Tensor) for each in tensors):
            raise ArgumentError(f"tensors must be {self.layers} lists of tensors, one a layer")
        if host is not None and list(map(len, host)) != list(map(len, tensors)):
            raise ArgumentError("host must have a tensor for each one of tensors")
        listed = []
        for layer, row in enumerate(tensors):
            for at, tensor in enumerate(row):
                place, whole = f"[{layer}][{at}]", None
                own = _as_rows(tensor, f"tensors{place}", self.local_slots)
                if host is not None:
                    whole = _as_rows(host[layer][at], f"host{place}", self.experts)
                    if _layout_of(host[layer][at]) != _layout_of(tensor):
                        raise ArgumentError(
                            f"host{place} must have the dtype, and within an expert the shape and "
                            f"strides, of tensors{place}"
                        )
                    whole = whole.view(torch.uint8)
                listed.append((layer, own.view(torch.uint8) if as_bytes else own, whole))
        return listed

    def start(self, tensors: ByLayer | None = None, host: ByLayer | None = None) -> None:
        """Starts the thread. The tensors must stay unchanged until `stop`.

        Args:
            tensors: For each layer, this rank's tensors of any dtype, each [local_slots, ...].
            host: The same with all experts, on the CPU. It also restores a dead rank's experts.
        """
        listed = [] if tensors is None else self._list(tensors, host, as_bytes=True)
        _native.rebalancer_start(self._native, listed)
        self._held.append(listed)

    def end_step(self, reports: Tensor | None) -> None:
        """Ends the step. `reports` is the receipt's "statistics" of the routing with `report`."""
        _native.balancer_end_step(self._native, reports)

    def stop(self) -> None:
        """Waits for the stream and ends the thread. All ranks call it between the same steps."""
        _native.rebalancer_stop(self._native)
        self._held.clear()

    def _allgather_for(self, purpose: str) -> _AllGather:
        return allgather_for(self._peers, purpose, self._deadline, Deadline.for_start)

    def _commit_or_sum(
        self, sums: bool, tensors: Callable[[], ByLayer], host: ByLayer | None, over: _AllGather
    ) -> None:
        listed = None
        try:
            listed = self._list(tensors(), host, as_bytes=not sums)
        finally:
            # Without a list, this only tells the other ranks of the failure.
            _native.rebalancer_commit_or_sum(
                self._native, self.rank, self.ranks, over, sums, listed
            )

    def commit(self, tensors: ByLayer, host: ByLayer | None = None) -> None:
        """Without the thread: makes the sweep or install that is due, and waits. Collective."""
        self._commit_or_sum(False, lambda: tensors, host, self._allgather_for("commit"))

    def sum_replicas(self, tensors: ByLayer) -> None:
        """Gives each slot of these float tensors the sum over its expert's slots. Collective."""
        self._commit_or_sum(True, lambda: tensors, None, self._allgather_for("sum replicas"))

    def reset(self) -> None:
        """After a failed step or commit: ends the thread, and gives all ranks one plan. Collective.

        Call it before changing the weights. It also clears an abort.
        """
        self._reset(self._allgather_for(RESET))

    def _reset(self, over: _AllGather) -> None:
        self._deadline.aborted = False
        _native.rebalancer_reset(self._native, self.rank, self.ranks, over)
        self._held.clear()

    def set_timeout(self, seconds: float) -> None:
        """Changes the deadline, also of waits under way. Safe from any thread."""
        _native.rebalancer_set_timeout(self._native, seconds)
        self._deadline.set(seconds)

    def abort(self) -> None:
        """Ends the waits of collective calls, now and until a reset. Safe from any thread."""
        _native.rebalancer_abort(self._native)
        self._deadline.aborted = True

    def install(self, plan: Array | Plan) -> None:
        """Asks for a plan, [layers, experts + spare_slots]. All ranks ask for the same."""
        _native.rebalancer_install(self._native, _as_plan(plan, "plan", self.experts))

    def moves(self) -> list[Move]:
        """With the caller as the source, all ranks' moves of the round that waits, if any."""
        packed = _native.rebalancer_moves(self._native)
        return [Move(*fields) for fields in struct.iter_unpack(f"{len(Move._fields)}i", packed)]

    def finish_moves(self, succeeded: bool = True) -> None:
        """Tells that this rank's part of `moves()` has completed, on the device too."""
        _native.rebalancer_finish_moves(self._native, succeeded)

    def drop_ranks(self, dead_ranks: Iterable[int]) -> None:
        """Plans without these ranks from now on, once all the others have said so too."""
        _native.rebalancer_drop_ranks(self._native, _as_mask(dead_ranks, self.ranks))

    def state(self) -> RebalancerState:
        return RebalancerState(*_native.rebalancer_state(self._native))

    def check(self) -> None:
        """Raises an error that the thread has reported since the last check."""
        _native.rebalancer_check(self._native)
