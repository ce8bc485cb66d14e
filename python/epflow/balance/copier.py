"""The spare slots that layers share for `copies`, and the group that they dispatch on."""

import itertools
import math
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from .. import _native
from .._checks import require_size
from ..bootstrap import allgather_for_creation
from ..errors import ArgumentError, UnavailableError
from ..group import Group

# True, or "spare_slots" and "cost".
Copies: TypeAlias = bool | Mapping[str, Any]

_OPTIONS = {"spare_slots": 2, "cost": None}
# Of the product that times a row: enough for the device to be bound by arithmetic.
_TIMED_ROWS, _TIMED_OUTPUTS = {"cuda": 4096, "cpu": 128}, {"cuda": 4096, "cpu": 256}
_TIMINGS = 4


def wants_copies(copies: Copies) -> bool:
    if not isinstance(copies, bool | Mapping):
        raise TypeError(f"copies is {copies!r}; it must be a bool or a dict of options")
    if isinstance(copies, Mapping):
        for name in (each for each in copies if each not in _OPTIONS):
            raise ArgumentError(f"copies sets {name}; its options are {', '.join(_OPTIONS)}")
    return copies is not False


def check_copies(copies: Copies, *, mesh_rebalances: bool, activations: Iterable[object]) -> bool:
    """Tells whether copies are wanted, and refuses what they cannot go with."""
    if not wants_copies(copies):
        return False
    if mesh_rebalances:
        refuse_copies("rebalance on a mesh, which makes copies of its own")
    # The rows that a run of the experts leaves out would add to such parameters' gradients.
    if any(isinstance(each, nn.Module) and list(each.parameters()) for each in activations):
        refuse_copies("an activation with parameters")
    return True


def refuse_copies(other: str) -> NoReturn:
    raise ArgumentError(f"copies cannot be combined with {other}; leave one of the two out")


def _seconds_per_weight(group: Group) -> float:
    """What one weight of an expert adds to the time of a row."""
    device, dtype = group.device, group.dtype
    rows = torch.ones(_TIMED_ROWS[device.type], group.hidden, dtype=dtype, device=device)
    weights = rows.new_ones(_TIMED_OUTPUTS[device.type], group.hidden)
    least = math.inf
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        for _ in range(_TIMINGS):
            nn.functional.linear(rows, weights)
        group._wait_for_stream()
        least = min(least, (time.perf_counter() - start) / _TIMINGS)
    return least / len(rows) / weights.numel()


class Copier:
    """Wraps `epf_copier`.

    Attributes:
        group: Its slots on each rank are the layers' own, and then the spare ones.
        cost, link_bytes_per_second: As in `epf_copier_info`.
        holder: Stands for the pass whose copies the spare slots hold, or are being sent.
        variant_key: Of `group` among another group's variants. No other variant has such a key.
    """

    _serials = itertools.count(1)

    def __init__(
        self, root: Group, layers_group: Group, expert_bytes: int, weights: int, spare_slots: int,
        cost: int | None,
    ) -> None:  # fmt: skip
        slots, own = layers_group.experts + root.ranks * spare_slots, layers_group._options
        self.spare_slots, self.holder = spare_slots, object()
        self.group = group = root._make_variant(
            experts=slots, max_tokens=0, max_statistics=max(own["max_statistics"], slots, 3),
            arena_bytes=own["arena_bytes"] + _native.copier_bytes(expert_bytes, spare_slots),
        )  # fmt: skip
        # Rows come from the arena only if the caller asked for one.
        group._core.has_arena = own["arena_bytes"] > 0
        try:
            # Narrower weights than the rows' are taken to be that much quicker.
            weights = min(weights, max(expert_bytes // group.dtype.itemsize, 1))
            row_seconds = 0.0 if cost else weights * _seconds_per_weight(group)
            allgather = allgather_for_creation(
                group._bootstrap, "create the copier", group._deadline
            )
            self._native, buffer, self.cost, self.link_bytes_per_second = _native.copier_create(
                group._native, group.rank, group.ranks, allgather, expert_bytes, spare_slots,
                cost or 0, row_seconds,
            )  # fmt: skip
        except BaseException:
            group.close()
            raise
        with torch.inference_mode(False):
            self._buffer: Tensor = torch.from_dlpack(buffer)  # type: ignore[attr-defined]
        self.variant_key = slots, -next(self._serials)

    def __deepcopy__(self, memo: object) -> "Copier":
        """Copies of a model share it, as they do the group."""
        return self

    def route(self, ids: Tensor, slots: Tensor, copies: Tensor, tag: int) -> None:
        _native.copier_route(self.group._native, self._native, ids, slots, copies, tag)

    def send(self, copies: Tensor, matrices: list[Tensor], tag: int) -> list[Tensor]:
        """From each tensor's own slots to its spare ones, both as matrices of bytes."""
        self.holder = object()
        found = _native.copier_transfer(
            self.group._native, self._native, copies, matrices, None, tag
        )
        return [
            self._buffer.narrow(0, offset, self.spare_slots * own.shape[1]).view(-1, own.shape[1])
            for offset, own in zip(memoryview(found).cast("q"), matrices, strict=True)
        ]

    def wait(self, copies: Tensor) -> None:
        _native.copier_wait(self.group._native, self._native, copies)

    def return_gradients(
        self, copies: Tensor, own: Sequence[Tensor], spare: Sequence[Tensor], tag: int
    ) -> None:
        """Adds to `own`, which are contiguous."""
        self.holder = object()
        to, added = ([each.flatten(1) for each in tensors] for tensors in (own, spare))
        _native.copier_transfer(self.group._native, self._native, copies, to, added, tag)


_made: "weakref.WeakKeyDictionary[Group, dict[object, Copier]]" = weakref.WeakKeyDictionary()


def copier_for(
    root: Group, layers_group: Group, copies: Copies, layers: Iterable[Iterable[Tensor]]
) -> Copier | None:
    """Gives the copier for layers with these stacks of experts, or None if there is to be none.

    `root` is the caller's group, and `layers_group` that one or its variant. Collective.
    """
    if not wants_copies(copies):
        return None
    options = {**_OPTIONS, **(copies if isinstance(copies, Mapping) else {})}
    spare_slots = require_size("spare_slots", options["spare_slots"], 1)
    cost = None if options["cost"] is None else require_size("cost", options["cost"], 1)
    if root.ranks == 1:
        return None
    if root.transport != "peer_memory":
        raise UnavailableError(
            f"the group spans {root.nodes} nodes over {root.transport}; copies are made only over "
            "peer memory, so use rebalance across nodes"
        )
    sizes = [[(each.shape[1:].numel(), each.itemsize) for each in layer] for layer in layers]
    expert_bytes, weights = max(
        (sum(count * width for count, width in layer), sum(count for count, _ in layer))
        for layer in sizes
    )
    made = _made.setdefault(root, {})
    key = (layers_group.experts, layers_group._options["max_statistics"], expert_bytes, spare_slots)
    # A rejoin drops the variants.
    if (found := made.get((key, cost))) is None or found.group not in root._variants.values():
        found = Copier(root, layers_group, expert_bytes, weights, spare_slots, cost)
    made[key, cost] = found
    # So that checks and fault calls reach it from both. Gradients are averaged on the layers'.
    for group in (root, layers_group):
        group._variants[found.variant_key] = found.group
    return found
