"""`epf_layer`, from logits or ids to the output, as a call and as an operator without a gradient.

Each rank decides alone whether to make this call or its steps one by one. Both ways look the same
to the peers, except that FP8 experts get their rows quantised here. Nothing is kept between calls.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import _native
from ._allocator import allocator_for
from ._checks import require_device
from ._core import Core
from ._ops import _define, _refuse_if_trace_fails
from ._torch_private import are_operators_intercepted
from .activations import Activation
from .feed_forward import FORMATS, GPU_ALIGNMENT, MOST_CPU_ROWS, Weights, is_aligned, suits_plain
from .gating import gate
from .group import Group
from .handle import HIGH_THROUGHPUT, LOW_LATENCY

# In the order in which the extension reads them after `k`.
_RULE = (
    *("score", "groups", "keep_groups", "group_score"),
    *("renormalize", "epsilon", "min_sum", "scale"),
)
_DEFAULTS = {name: (gate.__kwdefaults__ or {})[name] for name in (*_RULE, "expert_scale")}
_read_rule = operator.itemgetter(*_RULE)
_DEFAULT_RULE = _read_rule(_DEFAULTS)
_DISPATCH, _COMBINE = Group.dispatch, Group.combine


class Choices(NamedTuple):
    """`ids` and `weights`, or else `logits` and all that gating needs."""

    logits: Tensor | None
    ids: Tensor | None
    weights: Tensor | None
    bias: Tensor | None = None
    expert_scale: Tensor | None = None
    rule: tuple[Any, ...] = _DEFAULT_RULE


def gated(logits: Tensor, bias: Tensor | None, gating: Mapping[str, Any]) -> Choices | None:
    """None if `gating` has a keyword of `epflow.gate` that the call lacks."""
    if not gating:
        return Choices(logits, None, None, bias)
    given = {**_DEFAULTS, **gating}
    if len(given) > len(_DEFAULTS):
        return None
    rule = tuple(given[name] for name in _RULE) if is_compiling() else _read_rule(given)
    return Choices(logits, None, None, bias, given["expert_scale"], rule)


def can_be_sized(group: Group, tokens: int, low_latency: bool, capacity: int | None) -> bool:
    """Whether the call suits this step. Ranks with valid arguments agree on that."""
    if group._core.limits_experts:
        return False
    if low_latency:
        return group.max_tokens > 0 and tokens <= group.max_tokens
    # In high throughput a rank does not know its peers' tokens.
    return capacity is not None or group.ranks == 1


def _overrides_steps(group: Group) -> bool:
    """Whether a subclass or a patch has put other code in the methods that the call skips."""
    kind, own = type(group), group.__dict__
    if "dispatch" in own or "combine" in own:
        return True
    return kind.dispatch is not _DISPATCH or kind.combine is not _COMBINE


def takes_plain(group: Group, x: Tensor, weights: Weights, tokens: int) -> bool:
    """Whether the call is the way to run plain experts. `tokens` estimates those of all ranks."""
    if _overrides_steps(group) or not suits_plain(x, weights):
        return False
    if x.is_cuda:
        return is_compiling() or is_aligned(weights)
    if group.invariant:
        return True
    # A compiled graph gets no guard on its tokens for this.
    most = MOST_CPU_ROWS * max(group.experts // group.topk, 1)
    return statically_known_true(tokens <= most)


def run_layer(
    group: Group, x: Tensor, choices: Choices, experts: Weights, activation: Activation,
    addend: Tensor | None, statistics: Tensor | None, low_latency: bool, capacity: int | None,
    tag: int, out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Gives the output, and all ranks' `statistics`. A `capacity` of 0 counts as None."""
    core, low_latency = group._core, bool(low_latency)
    logits, ids, weights, bias, expert_scale, rule = choices
    as_operator = is_compiling() or are_operators_intercepted()
    try:
        if core.server is not None:
            core.server.pause()
        if as_operator:
            require_device(group.device, x=x, ids=ids, weights=weights, addend=addend)
    except Exception:
        core.refuse("layer", LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
        raise
    topk = group.topk if ids is None else ids.shape[1]
    if not as_operator:
        return _run(
            core, x, logits, ids, weights, addend, statistics, (bias, expert_scale, topk, *rule),
            experts, activation, low_latency, group.invariant, capacity or 0, tag, True, out,
        )  # fmt: skip
    made, gathered = torch.ops.epflow.layer.default(
        core.key, x, logits, ids, weights, addend, statistics, low_latency, group.invariant,
        capacity or 0, tag, *experts, *activation, bias, expert_scale, topk, *rule,
    )  # fmt: skip
    return made if out is None else out.copy_(made), None if statistics is None else gathered


def _default_capacity(core: Core, tokens: int, topk: int, low_latency: bool) -> int:
    """For given ids, which may repeat: as many as the separate steps would have taken."""
    if not low_latency:
        return tokens * topk
    room = core.ranks * core.max_tokens * min(topk, core.local_experts)
    return min(room, (tokens + (core.ranks - 1) * core.max_tokens) * topk)


def _from_arena(core: Core, like: Tensor, sizes: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    found = core.try_arena(sizes, dtype, strides)
    return allocator_for(like)(sizes, strides, dtype) if found is None else found


def _run(
    core: Core, x: Tensor, logits: Tensor | None, ids: Tensor | None, weights: Tensor | None,
    addend: Tensor | None, statistics: Tensor | None, gating: tuple[Any, ...], experts: Weights,
    activation: tuple[Any, ...], low_latency: bool, invariant: bool, capacity: int, tag: int,
    may_use_arena: bool, out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The workspace is allocated for each call, so graphs and streams need no care."""
    try:
        allocate, (tokens, hidden), gathered = allocator_for(x), x.shape, None
        if out is None:
            out = allocate((tokens, hidden), (hidden, 1), x.dtype)
        if statistics is not None:
            gathered = statistics.new_empty(core.ranks, statistics.numel())
        if ids is not None and not capacity:
            capacity = _default_capacity(core, tokens, ids.shape[1], low_latency)
        if core.has_arena and may_use_arena and not low_latency:
            allocate = functools.partial(_from_arena, core, x)
    except Exception:
        core.refuse("layer", LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
        raise
    _native.layer(
        core.native, x, out, logits, ids, weights, addend, statistics, gathered, *gating, *experts,
        FORMATS.get(experts.down.dtype, "plain"), *activation, low_latency, invariant,
        low_latency and core.fp8_combine, capacity, tag,
        0 if x.is_cuda else torch.get_num_threads(), allocate, torch.uint8,
    )  # fmt: skip
    return out, gathered


def _aligned(tensor: Any) -> Any:
    """A compiler does not know addresses while it traces. Inductor makes such copies too."""
    is_off = tensor is not None and tensor.is_cuda and tensor.data_ptr() % GPU_ALIGNMENT
    return tensor.clone() if is_off else tensor


def _layer(
    key: str, x: Tensor, logits: Tensor | None, ids: Tensor | None, weights: Tensor | None,
    addend: Tensor | None, statistics: Tensor | None, low_latency: bool, invariant: bool,
    capacity: int, tag: int, *rest: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    first = len(Weights._fields)
    second = first + len(Activation._fields)
    out, gathered = _run(
        Core.by_key[key], x, logits, ids, weights, addend, statistics, rest[second:],
        Weights(*map(_aligned, rest[:first])), rest[first:second], low_latency, invariant, capacity,
        tag, False,
    )  # fmt: skip
    return out, allocator_for(x)((0,), (1,), torch.int32) if gathered is None else gathered


def _layer_shapes(
    key: str, x: Tensor, logits: Tensor | None, ids: Tensor | None, weights: Tensor | None,
    addend: Tensor | None, statistics: Tensor | None, low_latency: bool, *rest: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    _refuse_if_trace_fails(key, "layer", LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
    sizes = (0,) if statistics is None else (Core.by_key[key].ranks, statistics.numel())
    return x.new_empty(x.shape), x.new_empty(sizes, dtype=torch.int32)


_define(
    "layer(str key, Tensor x, Tensor? logits, Tensor? ids, Tensor? weights, Tensor? addend,"
    " Tensor? statistics, bool low_latency, bool invariant, SymInt capacity, SymInt tag,"
    " Tensor gate_up, Tensor down, Tensor? gate_up_scales, Tensor? down_scales,"
    " Tensor? gate_up_bias, Tensor? down_bias, str kind, float alpha, float limit, float up_offset,"
    " bool interleaved, Tensor? bias, Tensor? expert_scale, SymInt k, str score, int groups,"
    " int keep_groups, str group_score, bool renormalize, float epsilon, float min_sum,"
    " float scale) -> (Tensor, Tensor)",
    _layer,
    _layer_shapes,
)
