"""Counting load and choosing replicas, on the step's path."""

import contextlib
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._checks import require_dimensions, require_size
from .._deadline import Deadline
from ..bootstrap import Bootstrap, Peers, allgather_for, resolve_device, to_bootstrap
from ..errors import ArgumentError, Error
from ..gating import gate
from ..group import Group
from .planner import WEIGHT_ROWS, Array, Floats, Plan, _as_loads, _as_plan

if TYPE_CHECKING:
    from typing_extensions import Self

Preference = Literal["none", "node", "rank"]
ReplicaRule = Literal["round_robin", "auto", "fixed", "shared", "split"]

# Gating's keywords, in the order in which the extension reads them after `k`.
_RULE = (
    *("score", "groups", "keep_groups", "group_score"),
    *("renormalize", "epsilon", "min_sum", "scale"),
)
_GATE_DEFAULTS: dict[str, Any] = gate.__kwdefaults__ or {}


class Loads(NamedTuple):
    """Each is [layers, experts]."""

    window: Floats
    decayed: Floats


# Not a tuple, since callers would unpack one, and it could then never grow.
@dataclass(frozen=True)
class BalancerState:
    """The fields of epf_balancer_state."""

    step: int
    counted_steps: int
    switched_step: int
    switch_pending: bool


def _close(native: object, held: list[object]) -> None:
    _native.balancer_close(native)
    held.clear()


def _native_of(group: Group | None) -> "_native.Group | None":
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group is a {type(group).__name__}; it must be an epflow.Group or None")
    return None if group is None else group._core.native


class Router:
    """What `Balancer` and `Rebalancer` share. On CUDA a step's calls run on the current stream.

    Attributes:
        layers, experts: The sizes of the loads.
        slots: Over all ranks. The exchange runs on slots, so it is the group's `experts`.
    """

    def __init__(
        self, native: object, device: torch.device, layers: int, experts: int, slots: int
    ) -> None:
        self._native, self._deadline, self._closed = native, Deadline(), False
        self.device, self.layers, self.experts, self.slots = device, layers, experts, slots
        # What must live until the library's thread has ended.
        self._held: list[object] = []
        self._finalizer = weakref.finalize(self, _close, native, self._held)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> object:
        raise TypeError(
            f"a {type(self).__name__}, or a model with one, cannot be copied or pickled"
        )

    def close(self) -> None:
        """Frees it. Local; on CUDA it synchronises, and its graphs must not be replayed."""
        _close(self._native, self._held)
        self._closed = True

    def route(
        self,
        ids: Tensor,
        layer: int = 0,
        *,
        real_tokens: Tensor | None = None,
        pin: Tensor | None = None,
        repeat: bool = False,
        out: Tensor | None = None,
        replica_rule: ReplicaRule = "round_robin",
        group: Group | None = None,
        low_latency: bool = False,
    ) -> Tensor:
        """Counts `ids`, [T, K], and gives the slots of their replicas.

        Args:
            real_tokens: int32 [1]. Rows from this one on add no load, and get -1.
            pin: int32 [E], which gets each expert's round-robin cursor as the call found it.
            repeat: Chooses as the call that wrote `pin` did, or without one as the layer's latest
                call, and counts nothing.
            out: Where to put the slots; it may be `ids`.
            replica_rule: See docs/balancing.md. "shared" and "split" share the ranks' counts, and
                "auto" may: the call is then collective, as a dispatch of `group` is.
            group: The one that will take the slots. Only "round_robin" chooses its masked ranks.
            low_latency: As in the dispatch that follows.
        """
        by_rule = (_native_of(group), replica_rule, low_latency)
        try:
            if group is not None and group._core.server is not None:
                group._core.server.pause()
            require_dimensions("ids", ids, 2, "[tokens, k]")
            out = ids.new_empty(ids.shape) if out is None else out
        except Exception:
            self._refuse_route(group, replica_rule, low_latency)
            raise
        _native.balancer_route(self._native, layer, out, real_tokens, pin, repeat, ids, *by_rule)
        return out

    def _refuse_route(self, group: Group | None, rule: ReplicaRule, low_latency: bool) -> None:
        """Uses up the step in which the peers share their counts, if there is one."""
        with contextlib.suppress(Error, TypeError):
            by_rule = (_native_of(group), rule, low_latency)
            _native.balancer_route(self._native, 0, None, None, None, False, None, *by_rule)

    def count(self, ids: Tensor, layer: int = 0, *, real_tokens: Tensor | None = None) -> None:
        """Adds `ids` to the step's load, and chooses nothing."""
        _native.balancer_route(
            self._native, layer, None, real_tokens, None, False, ids, None, "round_robin", False
        )

    def gate(
        self,
        logits: Tensor,
        k: int,
        layer: int = 0,
        *,
        real_tokens: Tensor | None = None,
        pin: Tensor | None = None,
        repeat: bool = False,
        replica_rule: ReplicaRule = "round_robin",
        group: Group | None = None,
        low_latency: bool = False,
        **rule: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`epflow.gate` with the keywords `rule`, then `route`. Returns `(weights, ids, slots)`.

        With round robin, and where no gradient is needed, a decoding batch takes one kernel.
        """
        given = {**_GATE_DEFAULTS, **rule}
        plain = rule.keys() <= _GATE_DEFAULTS.keys() and given["ids"] is None
        learns = any(
            getattr(each, "requires_grad", False) for each in (logits, given["expert_scale"])
        )
        if not plain or replica_rule != "round_robin" or (learns and torch.is_grad_enabled()):
            try:
                weights, ids = gate(logits, k, **rule)
            except Exception:
                self._refuse_route(group, replica_rule, low_latency)
                raise
            slots = self.route(
                ids, layer, real_tokens=real_tokens, pin=pin, repeat=repeat,
                replica_rule=replica_rule, group=group, low_latency=low_latency,
            )  # fmt: skip
            return weights, ids, slots
        tokens, experts = require_dimensions("logits", logits, 2, "[tokens, experts]").shape
        sizes = (tokens, min(require_size("k", k, 1), experts))  # the extension refuses more
        weights = logits.new_empty(sizes, dtype=torch.float32)
        ids, slots = (logits.new_empty(sizes, dtype=given["ids_dtype"]) for _ in range(2))
        _native.balancer_gate(
            self._native, layer, slots, real_tokens, pin, repeat,
            logits, weights, ids, given["bias"], given["expert_scale"], False, k,
            *(given[name] for name in _RULE),
        )  # fmt: skip
        return weights, ids, slots

    def set_counting(self, counting: bool) -> None:
        """Steps that end while it is off leave the loads as they are, in graphs too."""
        _native.balancer_set_counting(self._native, counting)

    def loads(
        self, process_group: Peers = None, *, summed: bool = False, timeout: float | None = None
    ) -> Loads:
        """Reads this rank's loads, from any thread and without waiting for a step.

        With `summed` it is collective, and sums over the ranks of `process_group`. It waits
        `timeout` seconds for them; None waits as long as a rebalancer's or a group's creation does.
        """
        peers = to_bootstrap(process_group, self.device) if summed else Bootstrap(0, 1, bytes)
        loads = Loads(*np.empty((2, self.layers, self.experts)))
        deadline, limit = self._deadline, Deadline.for_start
        if timeout is not None:
            if not timeout > 0:
                raise ArgumentError(f"timeout is {timeout}; it must be positive")
            deadline, limit = Deadline(timeout), Deadline.for_step
        allgather = allgather_for(peers, "sum the loads", deadline, limit)
        _native.balancer_read(self._native, *loads, peers.rank, peers.ranks, allgather)
        return loads

    def _view(self, capsule: object) -> Tensor:
        with torch.inference_mode(False):
            view: Tensor = torch.from_dlpack(capsule)  # type: ignore[attr-defined]
        return view


class Balancer(Router):
    """One rank's load counts and replica choices, under plans that the caller switches."""

    def __init__(
        self,
        experts: int,
        *,
        layers: int = 1,
        slots: int | None = None,
        plan: Array | Plan | None = None,
        rank: int = 0,
        ranks: int = 1,
        nodes: int = 1,
        ranks_alike: int = 1,
        prefer: Preference = "none",
        identity_experts: int = 0,
        window: int = 100,
        decay: float = 0.95,
        weight_rows: int = WEIGHT_ROWS,
        device: torch.device | str | int | None = None,
    ) -> None:
        """Local. The arguments are the fields of epf_balancer_config.

        Args:
            slots: Over all ranks. None: as many as `plan` has, or else one for each expert.
            plan: [layers, slots]. None: slot p holds expert p % experts.
            ranks_alike: Runs of this many ranks hold the same tokens, and choose alike.
            prefer: Replicas on this "node", or on this "rank", where there are any.
            window: The counted steps that the window sums.
            decay: A counted step multiplies the decayed load by this.
            weight_rows: The rows whose products take as long as reading their expert's weights.
        """
        device = resolve_device(device)
        table = None if plan is None else _as_plan(plan, "plan", experts)
        if slots is None:
            slots = experts if table is None else table.shape[1]
        native = _native.balancer_create(
            rank, ranks, backend=device.type, device=device.index or 0, layers=layers,
            experts=experts, identity_experts=identity_experts, slots=slots, nodes=nodes,
            ranks_alike=ranks_alike, prefer=prefer, window=window, decay=decay, plan=table,
            weight_rows=weight_rows,
        )  # fmt: skip
        super().__init__(native, device, layers, experts, slots)

    def counts(self) -> Tensor:
        """int32 [layers, E]: a view of the current step's counts, to ride as `statistics`."""
        return self._view(_native.balancer_counts(self._native)).view(self.layers, self.experts)

    def end_step(self, gathered: Tensor | None = None) -> None:
        """Ends the step for all layers, and makes the switch that is due.

        `gathered`, int32 [layers, ranks, E], holds all ranks' counts, whose sum then counts.
        """
        _native.balancer_end_step(self._native, gathered)

    def expect(self, rows: Array, first_layer: int = 0) -> None:
        """Tells the fixed rule of each expert's rows in a usual step, for plans staged later."""
        _native.balancer_expect(self._native, first_layer, _as_loads(rows))

    def stage(self, plan: Array | Plan, first_layer: int = 0) -> None:
        """Holds plans ready for the layers from `first_layer` on. A slot of -1 takes no tokens."""
        _native.balancer_stage(self._native, first_layer, _as_plan(plan, "plan", self.experts))

    def switch(self, step: int | None = None) -> None:
        """Makes `step` the first to use the staged plans. None switches here in the stream."""
        _native.balancer_switch(self._native, step)

    def state(self) -> BalancerState:
        """As the work that has run left it."""
        return BalancerState(*_native.balancer_state(self._native))
