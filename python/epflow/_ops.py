"""Dispatch and combine as torch operators, for autograd and torch.compile.

Each operator has a function that gives its outputs' shapes and one that runs it. They are ordered
effects, so a compiler neither drops a collective call whose result is unused nor reorders two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _torch_private
from ._allocator import allocator_for
from ._core import Call, Core, dispatch_call
from ._outputs import Storage
from .errors import UnavailableError
from .handle import BY_TOKEN, EXACT, Shape

_library = torch.library.Library("epflow", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")

    def fake(*arguments: Any) -> Any:
        _torch_private.keep_in_order(getattr(torch.ops.epflow, name).default)
        return shapes(*arguments)

    torch.library.register_fake(f"epflow::{name}", fake, lib=_library)
    _torch_private.declare_ordered(_library, f"epflow::{name}")


# ---- refusals ----
# Under fullgraph=True a bad argument ends the trace, and none of the graph runs. The peers then
# wait in the graph's first call, whichever call was at fault, so that is the one to refuse.


def _refuse_if_trace_fails(key: str, call: Call, regime: int) -> None:
    _torch_private.on_failed_trace(lambda: Core.by_key[key].refuse_now(call, regime))


# It takes and gives an empty tensor, since torch 2.11 drops an operator that has no result.
def _refuse_shapes(empty: Tensor, key: str, call: Call, regime: int) -> Tensor:
    _refuse_if_trace_fails(key, call, regime)
    return empty.new_empty(0)


def _refuse(empty: Tensor, key: str, call: Call, regime: int) -> Tensor:
    Core.by_key[key].refuse_now(call, regime)
    return empty.new_empty(0)


# ---- backward passes ----


class _FirstDerivative(torch.autograd.Function):
    """A backward operator whose results raise if they are differentiated again."""

    @staticmethod
    def forward(ctx: Any, operator: Any, weights: Tensor | None, *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise UnavailableError(
            "epflow's dispatch and combine have no second derivative; differentiate only once "
            "through them"
        )


def _run_backward(operator: Any, weights: Tensor | None, *arguments: Any) -> Any:
    """`weights` are the routing's, on which the results depend through the handle's memory."""
    if torch.is_grad_enabled():  # under create_graph=True
        return _FirstDerivative.apply(operator, weights, *arguments)  # type: ignore[no-untyped-call]
    return operator(*arguments)


# ---- dispatch ----


class DispatchInputs(NamedTuple):
    """The operator's arguments, in the order of its schema."""

    x: Tensor
    topk_weights: Tensor | None
    autograd_edge: Tensor | None  # see `Handle`
    ids: Tensor | None  # None in a cached dispatch,
    memory: Tensor | None  # which reads the handle's memory instead
    scales: Tensor | None
    statistics: Tensor | None
    key: str  # a `Core`'s
    shape: list[int]  # a `Shape`
    fields: str  # the receipt's, with a space between
    quantization: int
    invariant: bool
    storage: list[bool]  # a `Storage`
    # With a dense map for `ids` these are read, and `topk_weights` only take their gradient.
    dense_weights: Tensor | None


def dispatch(
    inputs: DispatchInputs,
) -> tuple[Tensor, Tensor | None, Tensor | None, dict[str, Tensor] | None, Tensor]:
    """Calls the operator. Gives the results of `Core.dispatch`, and then the new autograd edge."""
    rows, autograd_edge, *rest = torch.ops.epflow.dispatch.default(*inputs)
    scales = None
    if inputs.quantization or inputs.scales is not None:
        scales, *rest = rest
    if inputs.ids is None:
        return rows, scales, inputs.memory, None, autograd_edge
    names = ("expert_counts", "expert_offsets", *inputs.fields.split())
    return rows, scales, rest[0], dict(zip(names, rest[1:], strict=True)), autograd_edge


def _dispatch_results(
    rows: Tensor, scales: Tensor | None, memory: Tensor | None, receipt: dict[str, Tensor] | None
) -> list[Tensor]:
    """The rows, the autograd edge, any scales, and unless cached the memory and the receipt."""
    results = [rows, allocator_for(rows)((0,), (1,), torch.float32)]
    if scales is not None:
        results.append(scales)
    if memory is not None and receipt is not None:
        results += [memory, *receipt.values()]
    return results


def _dispatch_shapes(*arguments: Any) -> list[Tensor]:
    inputs = DispatchInputs._make(arguments)
    core, shape, storage = Core.by_key[inputs.key], Shape(*inputs.shape), Storage(*inputs.storage)
    measures = isinstance(shape.capacity, int) and shape.capacity == EXACT
    call: Call = "cached_dispatch" if inputs.ids is None else dispatch_call(shape.sms)
    _refuse_if_trace_fails(inputs.key, "measure" if measures else call, shape.regime)
    if measures:
        shape = shape.with_capacity(torch.library.get_ctx().new_dynamic_size())  # type: ignore[arg-type]
    memory = receipt = None
    if inputs.ids is not None:
        fields = inputs.fields.split()
        memory, receipt = core.allocate_routing(inputs.ids, shape, fields, inputs.statistics)
    rows = core.allocate_rows(inputs.x, shape, inputs.quantization, storage)
    scales = core.allocate_scales(inputs.x, inputs.scales, shape, inputs.quantization, storage)
    return _dispatch_results(rows, scales, memory, receipt)


def _dispatch(*arguments: Any) -> list[Tensor]:
    inputs = DispatchInputs._make(arguments)
    core, shape = Core.by_key[inputs.key], Shape(*inputs.shape)
    weights = inputs.topk_weights if inputs.dense_weights is None else inputs.dense_weights
    if inputs.ids is not None and shape.capacity == EXACT:
        shape = shape.with_capacity(core.measure(inputs.ids, shape)[0])
    rows, scales, memory, receipt = core.dispatch(
        shape, inputs.memory, inputs.x, scales=inputs.scales, ids=inputs.ids, weights=weights,
        statistics=inputs.statistics, fields=inputs.fields.split(),
        quantization=inputs.quantization, storage=Storage(*inputs.storage),
    )  # fmt: skip
    return _dispatch_results(rows, scales, memory, receipt)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given = DispatchInputs._make(inputs)
    rows, names = output[0], given.fields.split()
    ctx.core = Core.by_key[given.key]  # keeps the group alive
    ctx.shape = Shape(*given.shape).with_capacity(rows.shape[-2])
    ctx.invariant = given.invariant and ctx.shape.layout != BY_TOKEN
    ctx.rows_shape, ctx.dtype = rows.shape, given.x.dtype
    ctx.row_weights_at = names.index("row_weights") - len(names) if "row_weights" in names else None
    has_scales = bool(given.quantization) or given.scales is not None
    ctx.save_for_backward(given.memory if given.ids is None else output[2 + has_scales])
    ctx.set_materialize_grads(False)


def _differentiate_dispatch(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    (memory,) = ctx.saved_tensors
    grad_rows = grads[0]
    if grad_rows is None:
        grad_rows = memory.new_zeros(ctx.rows_shape, dtype=ctx.dtype)
    grad_row_weights = None if ctx.row_weights_at is None else grads[ctx.row_weights_at]
    grad_x, grad_weights = _run_backward(
        torch.ops.epflow.dispatch_backward, None,
        grad_rows, grad_row_weights, memory, ctx.core.key, list(ctx.shape), ctx.invariant,
    )  # fmt: skip
    wants_weights, wants_edge = ctx.needs_input_grad[1:3]
    grad_edge = grad_weights.new_zeros(0) if wants_edge else None
    return grad_x, grad_weights if wants_weights else None, grad_edge, *_no_grads(ctx, 3)


def _no_grads(ctx: Any, first: int) -> list[Any]:
    """None for each input from `first` on, with the nesting that torch expects for lists."""
    needs = ctx.needs_input_grad[first:]
    return [[None] * len(need) if isinstance(need, list) else None for need in needs]


def _dispatch_backward_shapes(
    grad_rows: Tensor, grad_row_weights: Tensor | None, memory: Tensor, key: str,
    shape: list[int], invariant: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    named = Shape(*shape)
    grad_x = grad_rows.new_empty(named.tokens, grad_rows.shape[-1])
    return grad_x, grad_rows.new_empty(named.tokens, named.topk, dtype=torch.float32)


def _dispatch_backward(
    grad_rows: Tensor, grad_row_weights: Tensor | None, memory: Tensor, key: str,
    shape: list[int], invariant: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    grads = _dispatch_backward_shapes(grad_rows, grad_row_weights, memory, key, shape, invariant)
    _native.dispatch_backward(
        Core.by_key[key].native, shape, memory, grad_rows=grad_rows,
        grad_row_weights=grad_row_weights, invariant=invariant, grad_x=grads[0],
        grad_weights=grads[1],
    )  # fmt: skip
    return grads


# ---- combine ----


class CombineInputs(NamedTuple):
    """The operator's arguments, in the order of its schema."""

    rows: Tensor
    # Unless `weights_given`, they are the routing's, and here only to take their gradient.
    weights: Tensor | None
    autograd_edge: Tensor | None  # see `Handle`
    identity: Tensor | None
    first_addend: Tensor | None
    second_addend: Tensor | None
    memory: Tensor  # the handle's
    key: str  # a `Core`'s
    shape: list[int]  # a `Shape`
    weights_given: bool
    weighted: bool
    invariant: bool
    grad_storage: list[bool]  # a `Storage`, for the gradient of `rows`
    fp8: bool = False


class _CombineBackwardInputs(NamedTuple):
    """The output's gradient, and what combine has saved of its inputs."""

    grad: Tensor
    rows: Tensor | None
    weights: Tensor | None
    identity: Tensor | None
    memory: Tensor
    key: str
    shape: list[int]
    weighted: bool
    invariant: bool
    grad_storage: list[bool]


def combine(inputs: CombineInputs) -> Tensor:
    out: Tensor = torch.ops.epflow.combine.default(*inputs)
    return out


def _combine_shapes(*arguments: Any) -> Tensor:
    inputs = CombineInputs._make(arguments)
    shape = Shape(*inputs.shape)
    _refuse_if_trace_fails(inputs.key, "combine", shape.regime)
    return inputs.rows.new_empty(shape.tokens, inputs.rows.shape[-1])


def _combine(*arguments: Any) -> Tensor:
    inputs = CombineInputs._make(arguments)
    return Core.by_key[inputs.key].combine(
        Shape(*inputs.shape), inputs.memory, inputs.rows,
        weights=inputs.weights if inputs.weights_given else None, identity=inputs.identity,
        weighted=inputs.weighted, invariant=inputs.invariant, first_addend=inputs.first_addend,
        second_addend=inputs.second_addend, fp8=inputs.fp8,
    )  # fmt: skip


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    given = CombineInputs._make(inputs)
    ctx.core = Core.by_key[given.key]  # keeps the group alive
    ctx.weights = given.weights  # never read, so that the caller may change a routing's in place
    ctx.options = (given.key, given.shape, given.weighted, given.invariant, given.grad_storage)
    rows = given.rows if given.weighted else None
    weights = given.weights if given.weights_given else None
    ctx.save_for_backward(rows, weights, given.identity, given.memory)


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, grad_weights, grad_identity = _run_backward(
        torch.ops.epflow.combine_backward, ctx.weights, grad, *ctx.saved_tensors, *ctx.options
    )
    grads = (grad_rows, grad_weights, grad_weights.new_zeros(0), grad_identity, grad, grad)
    wanted = (
        each if need else None for each, need in zip(grads, ctx.needs_input_grad, strict=False)
    )
    return *wanted, *_no_grads(ctx, len(grads))


def _combine_backward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _CombineBackwardInputs._make(arguments)
    grad, shape = inputs.grad, Shape(*inputs.shape)
    return (
        Core.by_key[inputs.key].allocate_rows(grad, shape, 0, Storage(*inputs.grad_storage)),
        grad.new_empty(shape.tokens, shape.topk, dtype=torch.float32),
        grad.new_empty(0 if inputs.identity is None else shape.tokens, grad.shape[1]),
    )


def _combine_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _CombineBackwardInputs._make(arguments)
    grad_rows, grad_weights, grad_identity = _combine_backward_shapes(*inputs)
    _native.combine_backward(
        Core.by_key[inputs.key].native, inputs.shape, inputs.memory, rows=inputs.rows,
        weights=inputs.weights, identity=inputs.identity, weighted=inputs.weighted,
        invariant=inputs.invariant, grad_out=inputs.grad, grad_rows=grad_rows,
        grad_weights=grad_weights, grad_identity=None if inputs.identity is None else grad_identity,
    )  # fmt: skip
    return grad_rows, grad_weights, grad_identity


_define("refuse(Tensor empty, str key, str call, int regime) -> Tensor", _refuse, _refuse_shapes)
_define(
    "dispatch(Tensor x, Tensor? topk_weights, Tensor? autograd_edge, Tensor? ids, Tensor? memory,"
    " Tensor? scales, Tensor? statistics, str key, SymInt[] shape, str fields, int quantization,"
    " bool invariant, bool[] storage, Tensor? dense_weights) -> Tensor[]",
    _dispatch,
    _dispatch_shapes,
)
_define(
    "dispatch_backward(Tensor grad_rows, Tensor? grad_row_weights, Tensor memory, str key,"
    " SymInt[] shape, bool invariant) -> (Tensor, Tensor)",
    _dispatch_backward,
    _dispatch_backward_shapes,
)
_define(
    "combine(Tensor rows, Tensor? weights, Tensor? autograd_edge, Tensor? identity,"
    " Tensor? first_addend, Tensor? second_addend, Tensor memory, str key, SymInt[] shape,"
    " bool weights_given, bool weighted, bool invariant, bool[] grad_storage, bool fp8) -> Tensor",
    _combine,
    _combine_shapes,
)
_define(
    "combine_backward(Tensor grad, Tensor? rows, Tensor? weights, Tensor? identity, Tensor memory,"
    " str key, SymInt[] shape, bool weighted, bool invariant, bool[] grad_storage)"
    " -> (Tensor, Tensor, Tensor)",
    _combine_backward,
    _combine_backward_shapes,
)
torch.library.register_autograd(
    "epflow::dispatch", _differentiate_dispatch, setup_context=_save_dispatch, lib=_library
)
torch.library.register_autograd(
    "epflow::combine", _differentiate_combine, setup_context=_save_combine, lib=_library
)
