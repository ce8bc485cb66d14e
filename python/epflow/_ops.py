"""Dispatch and combine as torch operators, for autograd and torch.compile.

Each operator has a function that gives its outputs' shapes and one that runs it. They are ordered
effects, so a compiler neither drops a collective call whose result is unused nor reorders two.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _native, _torch_private
from ._core import Call, Core, Storage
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
# It returns the rows, the link, the scales if any, and when routing the memory and the receipt.
# With a dense map for `ids` it reads `probabilities`, and `weights` only take their gradient.


def _dispatch_results(
    rows: Tensor, scales: Tensor | None, memory: Tensor | None, receipt: dict[str, Tensor] | None
) -> list[Tensor]:
    results = [rows, rows.new_empty(0, dtype=torch.float32)]
    if scales is not None:
        results.append(scales)
    if memory is not None and receipt is not None:
        results += [memory, *receipt.values()]
    return results


def _dispatch_shapes(
    x: Tensor, weights: Tensor | None, link: Tensor | None, ids: Tensor | None,
    memory: Tensor | None, scales: Tensor | None, statistics: Tensor | None, key: str,
    sizes: list[int], fields: str, quantization: int, invariant: bool, flags: list[bool],
    probabilities: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    core, shape, storage = Core.by_key[key], Shape(*sizes), Storage(*flags)
    measures = isinstance(shape.capacity, int) and shape.capacity == EXACT
    call: Call = "measure" if measures else "cached_dispatch" if ids is None else "dispatch"
    _refuse_if_trace_fails(key, call, shape.regime)
    if measures:
        shape = shape.with_capacity(torch.library.get_ctx().new_dynamic_size())  # type: ignore[arg-type]
    receipt = None
    if ids is not None:
        memory, receipt = core.allocate_routing(ids, shape, fields.split(), statistics)
    rows = core.allocate_rows(x, shape, quantization, storage)
    scales = core.allocate_scales(x, scales, shape, quantization, storage)
    return _dispatch_results(rows, scales, memory, receipt)


def _dispatch(
    x: Tensor, weights: Tensor | None, link: Tensor | None, ids: Tensor | None,
    memory: Tensor | None, scales: Tensor | None, statistics: Tensor | None, key: str,
    sizes: list[int], fields: str, quantization: int, invariant: bool, flags: list[bool],
    probabilities: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    core, shape = Core.by_key[key], Shape(*sizes)
    weights = weights if probabilities is None else probabilities
    if ids is not None and shape.capacity == EXACT:
        shape = shape.with_capacity(core.measure(ids, shape)[0])
    rows, scales, memory, receipt = core.dispatch(
        shape, memory, x, scales, ids, weights, statistics, fields.split(), quantization,
        Storage(*flags),
    )  # fmt: skip
    return _dispatch_results(rows, scales, memory, receipt)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, _, ids, memory, scales, _, key, sizes, fields, quantization, invariant, *_ = inputs
    rows, names = output[0], fields.split()
    ctx.core = Core.by_key[key]  # keeps the group alive
    ctx.shape = Shape(*sizes).with_capacity(rows.shape[-2])
    ctx.invariant = invariant and ctx.shape.layout != BY_TOKEN
    ctx.rows_shape, ctx.dtype = rows.shape, x.dtype
    ctx.row_weights_at = names.index("row_weights") - len(names) if "row_weights" in names else None
    has_scales = bool(quantization) or scales is not None
    ctx.save_for_backward(memory if ids is None else output[2 + has_scales])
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
    wants_weights, wants_link = ctx.needs_input_grad[1:3]
    grad_link = grad_weights.new_zeros(0) if wants_link else None
    return grad_x, grad_weights if wants_weights else None, grad_link, *_no_grads(ctx, 3)


def _no_grads(ctx: Any, first: int) -> list[Any]:
    """None for each input from `first` on, with the nesting that torch expects for lists."""
    needs = ctx.needs_input_grad[first:]
    return [[None] * len(need) if isinstance(need, list) else None for need in needs]


def _dispatch_backward_shapes(
    grad_rows: Tensor, grad_row_weights: Tensor | None, memory: Tensor, key: str,
    sizes: list[int], invariant: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = Shape(*sizes)
    grad_x = grad_rows.new_empty(shape.tokens, grad_rows.shape[-1])
    return grad_x, grad_rows.new_empty(shape.tokens, shape.topk, dtype=torch.float32)


def _dispatch_backward(
    grad_rows: Tensor, grad_row_weights: Tensor | None, memory: Tensor, key: str,
    sizes: list[int], invariant: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    grads = _dispatch_backward_shapes(grad_rows, grad_row_weights, memory, key, sizes, invariant)
    native = Core.by_key[key].native
    _native.dispatch_backward(native, sizes, memory, grad_rows, grad_row_weights, invariant, *grads)
    return grads


# ---- combine ----
# `weights` are the routing's, and there only to take their gradient, unless `weights_given`.


def _combine_shapes(
    rows: Tensor, weights: Tensor | None, link: Tensor | None, identity: Tensor | None,
    first: Tensor | None, second: Tensor | None, memory: Tensor, key: str, sizes: list[int],
    weights_given: bool, weighted: bool, invariant: bool, flags: list[bool],
) -> Tensor:  # fmt: skip
    shape = Shape(*sizes)
    _refuse_if_trace_fails(key, "combine", shape.regime)
    return rows.new_empty(shape.tokens, rows.shape[-1])


def _combine(
    rows: Tensor, weights: Tensor | None, link: Tensor | None, identity: Tensor | None,
    first: Tensor | None, second: Tensor | None, memory: Tensor, key: str, sizes: list[int],
    weights_given: bool, weighted: bool, invariant: bool, flags: list[bool],
) -> Tensor:  # fmt: skip
    given = weights if weights_given else None
    return Core.by_key[key].combine(
        Shape(*sizes), memory, rows, given, identity, weighted, invariant, first, second
    )


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, _, identity, _, _, memory, key, sizes, given, weighted, *modes = inputs
    ctx.core = Core.by_key[key]  # keeps the group alive
    ctx.weights = weights  # never read, so that the caller may change a routing's in place
    ctx.arguments = (key, sizes, weighted, *modes)
    ctx.save_for_backward(rows if weighted else None, weights if given else None, identity, memory)


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, grad_weights, grad_identity = _run_backward(
        torch.ops.epflow.combine_backward, ctx.weights, grad, *ctx.saved_tensors, *ctx.arguments
    )
    grads = (grad_rows, grad_weights, grad_weights.new_zeros(0), grad_identity, grad, grad)
    wanted = (
        each if need else None for each, need in zip(grads, ctx.needs_input_grad, strict=False)
    )
    return *wanted, *_no_grads(ctx, len(grads))


def _combine_backward_shapes(
    grad: Tensor, rows: Tensor | None, weights: Tensor | None, identity: Tensor | None,
    memory: Tensor, key: str, sizes: list[int], weighted: bool, invariant: bool, flags: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    shape = Shape(*sizes)
    return (
        Core.by_key[key].allocate_rows(grad, shape, 0, Storage(*flags)),
        grad.new_empty(shape.tokens, shape.topk, dtype=torch.float32),
        grad.new_empty(0 if identity is None else shape.tokens, grad.shape[1]),
    )


def _combine_backward(
    grad: Tensor, rows: Tensor | None, weights: Tensor | None, identity: Tensor | None,
    memory: Tensor, key: str, sizes: list[int], weighted: bool, invariant: bool, flags: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grad_rows, grad_weights, grad_identity = _combine_backward_shapes(
        grad, rows, weights, identity, memory, key, sizes, weighted, invariant, flags
    )
    _native.combine_backward(
        Core.by_key[key].native, sizes, memory, rows, weights, identity, weighted, invariant,
        grad, grad_rows, grad_weights, None if identity is None else grad_identity,
    )  # fmt: skip
    return grad_rows, grad_weights, grad_identity


_define("refuse(Tensor empty, str key, str call, int regime) -> Tensor", _refuse, _refuse_shapes)
_define(
    "dispatch(Tensor x, Tensor? weights, Tensor? link, Tensor? ids, Tensor? memory, Tensor? scales,"
    " Tensor? statistics, str key, SymInt[] sizes, str fields, int quantization, bool invariant,"
    " bool[] flags, Tensor? probabilities) -> Tensor[]",
    _dispatch,
    _dispatch_shapes,
)
_define(
    "dispatch_backward(Tensor grad_rows, Tensor? grad_row_weights, Tensor memory, str key,"
    " SymInt[] sizes, bool invariant) -> (Tensor, Tensor)",
    _dispatch_backward,
    _dispatch_backward_shapes,
)
_define(
    "combine(Tensor rows, Tensor? weights, Tensor? link, Tensor? identity, Tensor? first,"
    " Tensor? second, Tensor memory, str key, SymInt[] sizes, bool weights_given, bool weighted,"
    " bool invariant, bool[] flags) -> Tensor",
    _combine,
    _combine_shapes,
)
_define(
    "combine_backward(Tensor grad, Tensor? rows, Tensor? weights, Tensor? identity, Tensor memory,"
    " str key, SymInt[] sizes, bool weighted, bool invariant, bool[] flags)"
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
