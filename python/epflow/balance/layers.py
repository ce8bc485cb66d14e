"""Rebalancing for `MoE` and `parallelize`.

A step is one forward pass through the layers. While they only infer, the background thread moves
their weights. From the first pass that may learn, weights move only in `commit_rebalancing`.
"""

import functools
import itertools
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias, cast, get_args

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _followers, _native, _step_gather
from .._checks import require_device
from .._deadline import DEFAULT_SECONDS
from .._ops import _define
from .._torch_private import is_in_backward, on_failed_trace
from ..bootstrap import Peers
from ..errors import ArgumentError, Error, MismatchError
from ..group import Group
from ..handle import HIGH_THROUGHPUT, LOW_LATENCY
from ..marks import group_of_experts
from .balancer import ReplicaRule
from .placement import MARK, check_slots, is_first_slot, own_part, plan_of, save_slots
from .rebalancer import ByLayer, Rebalancer

# True, or keywords of `Rebalancer`, "background" and "replica_rule".
Rebalance: TypeAlias = bool | Mapping[str, Any]

# Optimizers whose step for an element depends on that element alone.
_ELEMENTWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_SET_BY_THE_MODEL = ("process_group", "experts", "layers", "identity_experts", "device")
_RULES_THAT_SHARE = ("shared", "split")
_ENDED = (
    "a pass in eval() with gradients enabled has ended background rebalancing, since a backward "
    "pass may follow; experts now move only in epflow.commit_rebalancing. Serve under "
    "torch.no_grad(), or pass rebalance={'background': False} if this is meant"
)


def is_wanted(rebalance: Rebalance) -> bool:
    if not isinstance(rebalance, bool | Mapping):
        raise TypeError(f"rebalance is {rebalance!r}; it must be a bool or a dict of options")
    return rebalance is not False


class LiveLayers:
    """A rebalancer, and the modules whose parameters hold its layers' slots along dimension 0."""

    # Operators name it by a string, as they do a group.
    by_key: ClassVar[weakref.WeakValueDictionary[str, "LiveLayers"]] = weakref.WeakValueDictionary()
    _serials = itertools.count()

    def __init__(
        self, peers: Peers, rebalance: Rebalance, loaded: bool, timeout: float = DEFAULT_SECONDS,
        bounds_rows: bool = False, **sizes: Any,
    ) -> None:  # fmt: skip
        """`loaded` modules hold all their experts when they are adopted. With `bounds_rows`, the
        caller has set a low-latency capacity.

        `timeout` is for this call. Later waits have that of the group which the layers step on.
        """
        options = dict(rebalance) if isinstance(rebalance, Mapping) else {}
        if taken := [name for name in _SET_BY_THE_MODEL if name in options]:
            raise ArgumentError(f"rebalance sets {taken[0]}, which only the model may")
        source = options.get("source", "peers")
        if source not in ("peers", "host") or (source == "host" and not loaded):
            raise ArgumentError(
                f"rebalance's source is {source!r}; it must be 'peers', or for parallelize 'host'"
            )
        self._from_host = source == "host"
        # For each layer, all its experts by the parameter's name.
        self._host: list[dict[str, Tensor]] = []
        self._background = bool(options.pop("background", True))
        self._rule: ReplicaRule = options.pop("replica_rule", "auto")
        if self._rule not in get_args(ReplicaRule):
            raise ArgumentError(
                f"rebalance's replica_rule is {self._rule!r}; it must be one of "
                f"{list(get_args(ReplicaRule))}"
            )
        self._has_timeout = "timeout" in options
        self.rebalancer = Rebalancer(peers, **sizes, **{"timeout": timeout, **options})
        # Decode's rules send all of an expert's rows to one rank, which a capacity that was chosen
        # for level rows may not hold. One rank's reason decides for all, since the rule sets the
        # number of steps, and the library's "auto" sees only this rank's `prefer`.
        reason = bounds_rows or options.get("prefer", "none") != "none"
        self.identity, any_reason = _agree(self.rebalancer, self._rule == "auto", reason)
        if self._rule == "auto" and (any_reason or not self.rebalancer.has_replicas):
            self._rule = "round_robin"
        # The group over slots, and by `low_latency` the rule that the layers take in it.
        self._attached: Group | None = None
        self._rules: dict[bool, ReplicaRule] = {False: "round_robin", True: "round_robin"}
        self.modules: list[nn.Module] = []
        self._key = str(next(self._serials))
        self.by_key[self._key] = self
        # Where each layer's parameters lay when the thread was started.
        self._addresses: list[list[int]] | None = None
        self._hooked: dict[int, nn.Parameter] = {}
        # The report has been handed to a dispatch, and that step has not ended.
        self._reporting = False
        # The thread was stopped after such a step, in which the peers may have switched plans.
        self._may_be_behind = False
        # The count of reported steps at the latest load, until a commit.
        self._loaded_at: int | None = None
        # The slots were loaded by a plan that may not be the peers'.
        self._needs_load = False
        with torch.inference_mode(False):
            self._zero_cursors = self.rebalancer.report.new_zeros(self.rebalancer.experts)
        _followers.register(self)

    @property
    def statistics(self) -> int:
        """The `max_statistics` that the layers need of their group."""
        counts = 0 if self._rule in ("round_robin", "fixed") else self.rebalancer.experts
        return max(len(self.rebalancer.report), counts)

    def attach(self, group: Group) -> None:
        """`group` has the rebalancer's slots as its experts."""
        self._attached = group
        for low_latency in self._rules:
            rule = _native.balancer_resolve_rule(
                self.rebalancer._native, group._core.native, self._rule, low_latency
            )
            self._rules[low_latency] = cast(ReplicaRule, rule)

    @property
    def _group(self) -> Group:
        group = group_of_experts(self.modules[0])
        assert group is not None
        return group

    def follows(self, group: object) -> bool:
        own = group_of_experts(self.modules[0]) if self.modules else None
        return own is group and not self.rebalancer._closed

    def set_timeout(self, seconds: float) -> None:
        self.rebalancer.set_timeout(seconds)
        self._has_timeout = True

    def abort(self) -> None:
        self.rebalancer.abort()

    def _adopt_timeout(self) -> None:
        if not self._has_timeout:
            self.set_timeout(self._group._deadline.seconds)

    def _in_steps(self, purpose: str) -> Callable[[bytes], bytes]:
        """An all-gather that has its place in the order of the layers' steps."""
        self._adopt_timeout()
        # The library would wait for the stream too, but deaf to Ctrl-C.
        _step_gather.wait_for_stream(self._group)
        return functools.partial(_step_gather.allgather, self._group, f"{purpose} {self.identity}")

    def reset(self) -> None:
        """Gives all ranks one plan. The group calls it at the end of its own reset or mask."""
        rebalancer, over = self.rebalancer, self._in_steps("reset")
        started, before = self.is_started, rebalancer.plan()
        self._addresses = None
        try:
            rebalancer._reset(over)
        finally:
            if not torch.equal(rebalancer.plan(), before):
                # A load has overwritten the staging slots, which now serve.
                self._needs_load = self._loaded_at == rebalancer.state().reported_steps
                self._may_be_behind = False
            if started:  # and a graph's replay would not start it again
                self.start()
        self._needs_load = self._needs_load and not self._may_be_behind
        self._reporting = self._may_be_behind = False

    def note_load(self) -> None:
        self._loaded_at = self.rebalancer.state().reported_steps
        self._needs_load = self._may_be_behind

    def adopt(self, module: nn.Module) -> None:
        """Makes `module` the next layer."""
        setattr(module, MARK, (self, len(self.modules)))
        self.modules.append(module)
        if self._from_host:
            self._host.append({})
            self.keep_on_host(module, dict(module.named_parameters(recurse=False)))
        module.register_state_dict_post_hook(save_slots)
        module.register_load_state_dict_pre_hook(check_slots)

    def keep_on_host(self, module: nn.Module, whole: Mapping[str, Tensor]) -> None:
        """Notes new values of all the module's experts, while the thread is stopped."""
        for name, value in whole.items() if self._from_host else ():
            like = module.get_parameter(name)
            self._host[getattr(module, MARK)[1]][name] = value.detach().to(
                "cpu", like.dtype, copy=True, memory_format=torch.contiguous_format
            )

    def _parameters(self, layer: int) -> list[nn.Parameter]:
        return list(self.modules[layer].parameters(recurse=False))

    def _addresses_of(self, layer: int) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters(layer)]

    @property
    def is_started(self) -> bool:
        return self._addresses is not None

    def start(self) -> None:
        layers = range(len(self.modules))
        self._adopt_timeout()
        host = [list(whole.values()) for whole in self._host] or None
        self.rebalancer.start([self._parameters(layer) for layer in layers], host)
        self._addresses = [self._addresses_of(layer) for layer in layers]

    def stop(self) -> bool:
        """Tells whether the thread was started."""
        started = self.is_started
        if started:
            self._may_be_behind |= self._reporting and self.rebalancer.state().migrating
            self.rebalancer.stop()
            self._addresses = None
        return started

    def _end_background(self) -> None:
        if self._from_host:
            raise ArgumentError(
                "rebalance's source is 'host', and that copy would go stale in training; run the "
                "model under eval() and torch.no_grad()"
            )
        self._background = False
        self.stop()

    def refuse(self, low_latency: bool, sized: bool | None) -> None:
        """Uses up a layer's steps, in place of `route` and all that follows it.

        The layer's dispatch is `sized` if it has a capacity. None leaves it to the caller.
        """
        if is_compiling():
            empty = torch.empty(0, device=self.rebalancer.device)
            torch.ops.epflow.refuse_live(empty, self._key, low_latency, sized)
        else:
            self.refuse_now(low_latency, sized)

    def refuse_now(self, low_latency: bool, sized: bool | None, has_shared: bool = False) -> None:
        if self._attached is None:
            return
        core, regime = self._attached._core, LOW_LATENCY if low_latency else HIGH_THROUGHPUT
        if self._rules[low_latency] in _RULES_THAT_SHARE and not has_shared:
            core.refuse_now("prepare", regime)
        if sized is not None:
            core.refuse_now("layer" if low_latency or sized else "measure", regime)

    def route(
        self, ids: Tensor, layer: int, counted: Tensor | None = None, low_latency: bool = False,
        sized: bool | None = False,
    ) -> tuple[Tensor, dict[str, Any]]:  # fmt: skip
        """Gives the slots, and more keywords for their dispatch. If it raises, it has refused.

        `counted`, bool [T], marks the tokens that count as load. The others get slots too.
        """
        try:
            _check_counted(ids, counted)
        except Exception:
            self.refuse(low_latency, sized)
            raise
        learns = self.modules[layer].training or torch.is_grad_enabled()
        step = (layer, learns, low_latency, sized)
        if is_compiling():
            slots: Tensor = torch.ops.epflow.choose_slots(ids, counted, self._key, *step)
        else:
            slots = self._choose_slots(ids, counted, *step)
        if learns or layer < len(self.modules) - 1:
            return slots, {}
        return slots, {"statistics": self.rebalancer.report, "receipt": ["statistics"]}

    def _choose_slots(
        self, ids: Tensor, counted: Tensor | None, layer: int, learns: bool, low_latency: bool,
        sized: bool | None,
    ) -> Tensor:  # fmt: skip
        rebalancer, rule = self.rebalancer, self._rules[low_latency]
        counts_apart = learns or counted is not None
        try:
            load = ids if counted is None else ids.where(counted[:, None], -1)
            self._begin_layer(layer, learns)
            if rule == "round_robin" and not learns:
                slots = rebalancer.route(load, layer)
                if counted is None:
                    return slots
                # Only counted tokens advance the cursors, so replicas share the real load evenly.
                return slots.where(counted[:, None], rebalancer.route(ids, layer, repeat=True))
            if counts_apart and not is_in_backward():
                rebalancer.count(load, layer)
        except Exception:
            self.refuse(low_latency, sized)
            raise
        try:
            # Round-robin cursors start from 0, so a recomputed pass chooses alike at any time.
            return rebalancer.route(
                ids, layer, pin=self._zero_cursors, repeat=counts_apart, replica_rule=rule,
                group=self._attached, low_latency=low_latency,
            )  # fmt: skip
        except Exception:
            self.refuse_now(low_latency, sized, has_shared=True)
            raise

    def _begin_layer(self, layer: int, learns: bool) -> None:
        if self._needs_load:
            raise MismatchError(
                "weights were loaded after a failed step in which the plan may have changed; call "
                "the group's reset() on all ranks, and then load them again"
            )
        if learns:
            evaluates = self._background and not self.modules[layer].training
            self._end_background()
            if evaluates:
                warnings.warn(_ENDED, RuntimeWarning, stacklevel=2)
            self._hook_gradients(layer)
            return
        if self._addresses is not None and self._addresses[layer] != self._addresses_of(layer):
            self.stop()
        if self._background and self._addresses is None:
            self.start()
        self._reporting |= layer == len(self.modules) - 1

    def end_layer(self, layer: int, reports: Tensor | None, results: Tensor) -> None:
        """Follows the layer's combine. `reports` are the statistics that its dispatch gathered."""
        if layer < len(self.modules) - 1:
            return
        if is_compiling():
            torch.ops.epflow.end_step(results.detach(), reports, self._key)
        else:
            self._end_step(reports)

    def _end_step(self, reports: Tensor | None) -> None:
        if is_in_backward():
            return
        self.rebalancer.end_step(reports)
        self._reporting = False
        try:
            self.rebalancer.check()
        except Error as error:
            # The step itself is sound, and the other ranks go on to the next.
            warnings.warn(f"rebalancing failed: {error}", RuntimeWarning, stacklevel=2)

    def _hook_gradients(self, layer: int) -> None:
        for parameter in self._parameters(layer) if self.rebalancer.has_replicas else ():
            if parameter.requires_grad and id(parameter) not in self._hooked:
                _watch_optimizers()
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(functools.partial(self._sum_gradient, layer))

    def _sum_gradient(self, layer: int, gradient: Tensor) -> Tensor:
        """Each backward pass's share is summed before it accumulates, so none counts twice."""
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        layers = range(len(self.modules))
        self._commit_or_sum(True, lambda: [[gradient] if at == layer else [] for at in layers])
        return gradient

    @torch.no_grad()
    def equalize_replicas(self, stepped: set[int]) -> None:
        """Gives an expert's replicas the first one's values, in parameters with these ids."""
        if stepped.isdisjoint(self._hooked):
            return
        layers = range(len(self.modules))
        for layer, module in enumerate(self.modules):
            plan = plan_of(module)
            assert plan is not None
            firsts = own_part(is_first_slot(plan), self._group).to(self.rebalancer.device)
            for parameter in (each for each in self._parameters(layer) if id(each) in stepped):
                values = parameter.where(firsts.view(-1, *[1] * (parameter.ndim - 1)), 0)
                by_layer = [[values] if at == layer else [] for at in layers]
                self._commit_or_sum(True, by_layer.copy)
                parameter.copy_(values)

    def _commit_or_sum(self, sums: bool, tensors: Callable[[], ByLayer]) -> None:
        if masked := self._group.masked_ranks():
            raise ArgumentError(f"rank {masked[0]} is masked, but rebalanced training needs all")
        self.rebalancer._commit_or_sum(
            sums, tensors, None, self._in_steps("sum" if sums else "commit")
        )

    def commit(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._end_background()
        self._loaded_at = None
        self._commit_or_sum(
            False,
            lambda: [
                [each for own in self._parameters(layer) for each in _with_state(own, optimizers)]
                for layer in range(len(self.modules))
            ],
        )
        self._may_be_behind = False  # a commit compares the ranks' plans


def _after_step(optimizer: Optimizer, *arguments: object) -> None:
    """Replicas get equal gradients, but an optimizer may also look at a rank's other experts."""
    if type(optimizer) not in _ELEMENTWISE:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for live in list(LiveLayers.by_key.values()):
            live.equalize_replicas(stepped)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _agree(rebalancer: Rebalancer, is_auto: bool, reason: bool) -> tuple[int, bool]:
    """Gives the identity that rank 0 draws, and whether any rank has a `reason`. Collective."""
    records = secrets.token_bytes(7) + bytes([reason])
    if rebalancer.ranks > 1:
        # Ranks that differ in the purpose raise MismatchError.
        purpose = "choose the replica rule" if is_auto else "name the rebalancer"
        records = rebalancer._allgather_for(purpose)(records)
    return 1 + int.from_bytes(records[:7], "little"), any(records[7::8])


def _with_state(parameter: nn.Parameter, optimizers: tuple[Optimizer, ...]) -> Iterator[Tensor]:
    yield parameter
    if parameter.grad is not None:
        yield parameter.grad
    for optimizer in optimizers:
        for name, value in sorted(optimizer.state.get(parameter, {}).items()):
            if not isinstance(value, Tensor) or value.numel() == 1:
                continue
            if value.shape[0] != parameter.shape[0]:
                raise ArgumentError(
                    f"the optimizer's {name} has shape {list(value.shape)}; to move with the "
                    f"experts it must be [{parameter.shape[0]}, ...]"
                )
            yield value


def _check_counted(ids: Tensor, counted: Tensor | None) -> None:
    require_device(ids.device, counted=counted)
    if counted is not None and (counted.dtype != torch.bool or counted.shape != ids.shape[:1]):
        raise ArgumentError(
            f"counted is {counted.dtype} {list(counted.shape)}; it must be torch.bool "
            f"[{ids.shape[0]}], one for each token"
        )


def _choose_slots(ids: Tensor, counted: Tensor | None, key: str, *step: Any) -> Tensor:
    return LiveLayers.by_key[key]._choose_slots(ids, counted, *step)


def _refuse(empty: Tensor, key: str, low_latency: bool, sized: bool | None) -> Tensor:
    LiveLayers.by_key[key].refuse_now(low_latency, sized)
    return empty.new_empty(0)


def _refuse_shapes(empty: Tensor, key: str, low_latency: bool, sized: bool | None) -> Tensor:
    """If the trace fails, none of its graph runs, and the peers wait in this layer's steps."""
    on_failed_trace(lambda: LiveLayers.by_key[key].refuse_now(low_latency, sized))
    return empty.new_empty(0)


def _slot_shapes(
    ids: Tensor, counted: Tensor | None, key: str, layer: int, learns: bool, low_latency: bool,
    sized: bool | None,
) -> Tensor:  # fmt: skip
    _refuse_shapes(ids, key, low_latency, sized)
    return ids.new_empty(ids.shape)


def _end_step(results: Tensor, reports: Tensor | None, key: str) -> Tensor:
    """`results` only keeps it after the experts' work."""
    LiveLayers.by_key[key]._end_step(reports)
    return results.new_empty(0)


_define(
    "choose_slots(Tensor ids, Tensor? counted, str key, int layer, bool learns, bool low_latency,"
    " bool? sized) -> Tensor",
    _choose_slots,
    _slot_shapes,
)
_define(
    "refuse_live(Tensor empty, str key, bool low_latency, bool? sized) -> Tensor",
    _refuse,
    _refuse_shapes,
)
_define(
    "end_step(Tensor results, Tensor? reports, str key) -> Tensor",
    _end_step,
    lambda results, *rest: results.new_empty(0),
)


def live_layers(model: nn.Module) -> list[LiveLayers]:
    marks = (getattr(module, MARK) for module in model.modules() if hasattr(module, MARK))
    return list(dict.fromkeys(live for live, _ in marks))


def note_loaded(module: nn.Module, whole: Mapping[str, Tensor]) -> None:
    getattr(module, MARK)[0].keep_on_host(module, whole)
