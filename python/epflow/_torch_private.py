"""Every name of torch's that epflow uses and torch does not promise to keep.

Where a name is missing, its user falls back to a public one if that gives the same result, and
otherwise raises `UnavailableError`. Importing this module never fails for want of one.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ArgumentError, UnavailableError


def _find(path: str) -> Any:
    """Gives the object at a dotted path from `torch`, or None. It imports nothing."""
    found: Any = torch
    for name in path.split(".")[1:]:
        found = getattr(found, name, None)
    return found


def _unavailable(name: str, purpose: str) -> UnavailableError:
    return UnavailableError(
        f"torch {torch.__version__} lacks {name}, which epflow needs {purpose}; use another "
        "release of torch, or a later one of epflow"
    )


# ---- Allocation ----

# From sizes, strides and a dtype to an uninitialised tensor.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

# What Inductor's generated code allocates with, or None.
empty_on_cpu: Allocator | None = _find("torch._C._dynamo.guards._empty_strided_cpu")
empty_on_current_gpu: Allocator | None = _find("torch._C._dynamo.guards._empty_strided_cuda")
current_gpu: Callable[[], int] = _find("torch._C._cuda_getDevice") or torch.cuda.current_device
# A GPU's current stream takes several microseconds to get, and its address a fraction of one.
current_stream_address: Callable[[int], int] = _find("torch._C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)


# ---- Autograd and DistributedDataParallel ----

_TO_KEEP_APART = "to keep each rank's experts apart"
_graph_task_id: Callable[[], int] | None = _find("torch._C._current_graph_task_id")


def is_in_backward() -> bool:
    """Whether autograd's engine runs this code, as it does when a checkpoint is recomputed."""
    if _graph_task_id is None:
        raise _unavailable("torch._C._current_graph_task_id", "to tell a recomputation")
    return _graph_task_id() != -1


_has_forward_gradients: Callable[[], bool] | None = _find("torch._C._is_fwd_grad_enabled")


def is_in_autograd_function() -> bool:
    """Whether an autograd function's `forward` runs this code. True if torch cannot tell.

    Unlike `no_grad`, that also turns forward-mode gradients off.
    """
    has_them = _has_forward_gradients is not None and _has_forward_gradients()
    return not (has_them or torch.is_inference_mode_enabled())


def has_forward_hooks(module: nn.Module) -> bool:
    """True if torch cannot tell."""
    before = getattr(module, "_forward_pre_hooks", True)
    return bool(before or getattr(module, "_forward_hooks", True))


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """True if torch cannot tell."""
    return bool(getattr(module, "_forward_pre_hooks", True))


_modules: Any = _find("torch.nn.modules.module")


def has_global_forward_hooks() -> bool:
    """Whether any hook is registered for all modules. True if torch cannot tell."""
    before = getattr(_modules, "_global_forward_pre_hooks", True)
    return bool(before or getattr(_modules, "_global_forward_hooks", True))


def has_backward_hooks(module: nn.Module) -> bool:
    """Of its own or for all modules. True if torch cannot tell."""
    return bool(
        getattr(module, "_backward_pre_hooks", True)
        or getattr(module, "_backward_hooks", True)
        or getattr(_modules, "_global_backward_pre_hooks", True)
        or getattr(_modules, "_global_backward_hooks", True)
    )


_count_dispatch_modes: Callable[[], int] | None = _find("torch._C._len_torch_dispatch_stack")
_has_transforms: Callable[[], bool] | None = _find("torch._C._are_functorch_transforms_active")
_is_tracing: Callable[[], bool] = _find("torch._C._is_tracing") or _find("torch.jit.is_tracing")


def are_operators_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or `torch.func` is at work. True if torch cannot tell."""
    if _count_dispatch_modes is None or _has_transforms is None:
        return True
    return _count_dispatch_modes() > 0 or _has_transforms() or _is_tracing()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the backward pass under way ends, after those queued before it."""
    name = "torch.autograd.Variable._execution_engine.queue_callback"
    queue = _find(name)
    if queue is None:
        raise _unavailable(name, "to average gradients after the backward pass")
    queue(callback)


def ignore_in_started_ddp(wrapper: nn.Module, names: Iterable[str]) -> None:
    """As `ignore_in_ddp`, for a wrapper whose constructor is about to take its module."""
    if not hasattr(wrapper, "parameters_to_ignore"):
        raise _unavailable("DistributedDataParallel.parameters_to_ignore", _TO_KEEP_APART)
    wrapper.parameters_to_ignore.update(names)  # type: ignore[operator, union-attr]


def ignore_in_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Makes a DistributedDataParallel around `module` leave these parameters and buffers alone.

    The names replace those of an earlier call.
    """
    name = "torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model"
    ignore = _find(name)
    if ignore is None:
        raise _unavailable(name, _TO_KEEP_APART)
    ignore(module, list(names))


# ---- torch.compile's wrapper ----

# The attribute under which it holds its module.
COMPILED = "_orig_mod"


def uncompiled(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(COMPILED, module)


# ---- FSDP2 and DTensor ----


def is_fsdp_managed(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def optimized_parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The modules' parameters, with FSDP's shards in place of those that it has gathered."""
    found: dict[int, Tensor] = {}
    shards: dict[int, Tensor] = {}
    for module in dict.fromkeys(each for root in modules for each in root.modules()):
        if hasattr(type(module), "_get_fsdp_state"):
            shards.update(_fsdp_shards(module))
        for parameter in module.parameters(recurse=False):
            optimized = shards.get(id(parameter), parameter)
            found[id(optimized)] = optimized
    return list(found.values())


def _fsdp_shards(module: Any) -> dict[int, Tensor]:
    state = module._get_fsdp_state()
    try:
        several = hasattr(state, "_fsdp_param_groups")
        groups = state._fsdp_param_groups if several else [state._fsdp_param_group]
        return {
            id(each._unsharded_param): each.sharded_param
            for group in filter(None, groups)
            for each in group.fsdp_params
            if hasattr(each, "_unsharded_param")
        }
    except AttributeError as error:
        raise _unavailable(f"FSDP's {error.name}", "to find its shards") from None


def allow_mixed_tensors() -> None:
    """Lets torch's functions take plain tensors, as replicated, beside DTensors on any meshes.

    It changes only calls that would have raised. The first part holds for the calling thread.
    """
    allow = _find("torch._C._set_dtensor_allow_implicit_replication")
    if allow is None:
        raise _unavailable("torch._C._set_dtensor_allow_implicit_replication", "for mixed lists")
    allow(True)
    _split_lists_by_mesh()
    _mend_assignment_to_data()


@functools.cache
def _mend_assignment_to_data() -> None:
    """torch's `parameter.data = value` leaves a DTensor's values as they were, without an error.

    PEFT's safe merge assigns so, as do loops that widen parameters. Only experts are mended.
    """
    from torch.distributed.tensor import DTensor

    plain: Any = Tensor.data

    def assign(tensor: Any, value: Any) -> None:
        names = tensor.device_mesh.mesh_dim_names or ()
        if "ep" in names and isinstance(value, DTensor):
            own, new = tensor._local_tensor, value._local_tensor
            if not (own.dtype == new.dtype and own.is_set_to(new)):
                if len(names) > 1:
                    raise ArgumentError(
                        "FSDP would not see an assignment to the experts' data; use copy_, and in "
                        "PEFT safe_merge=False"
                    )
                tensor._local_tensor, tensor._spec = new.detach(), value._spec
        plain.__set__(tensor, value)

    DTensor.data = property(plain.__get__, assign)  # type: ignore[assignment]


def _by_mesh(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Plain tensors come first."""
    found: dict[object, list[Tensor]] = {None: []}
    for tensor in tensors:
        found.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return [alike for alike in found.values() if alike]


@functools.cache
def _split_lists_by_mesh() -> None:
    """Where a name is missing, torch's own error about mixed tensors remains."""
    from torch.distributed.tensor import DTensor

    clipping = sys.modules["torch.nn.utils.clip_grad"]
    norm_of = getattr(clipping, "_get_total_norm", None)
    clip_alike = getattr(clipping, "_clip_grads_with_norm_", None)

    def total_norm(tensors: Any, norm_type: float = 2.0, *rest: Any, **named: Any) -> Any:
        assert norm_of is not None
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if len(parts := _by_mesh(tensors)) < 2:
            return norm_of(tensors, norm_type, *rest, **named)
        norms = [norm_of(alike, norm_type) for alike in parts]
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in norms]
        return norm_of(whole, norm_type, *rest, **named)

    def clip(parameters: Any, *rest: Any, **named: Any) -> None:
        assert clip_alike is not None
        for alike in _by_mesh([parameters] if isinstance(parameters, Tensor) else parameters):
            clip_alike(alike, *rest, **named)

    if norm_of is not None and clip_alike is not None:
        vars(clipping).update(_get_total_norm=total_norm, _clip_grads_with_norm_=clip)

    # GradScaler's check, whose handler takes the first tensor's mesh for that of all.
    check = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers = getattr(getattr(DTensor, "_op_dispatcher", None), "_custom_op_handlers", {})
    check_alike = handlers.get(check)

    def check_mixed(operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        assert check_alike is not None
        for alike in _by_mesh(arguments[0]):
            if isinstance(alike[0], DTensor):
                check_alike(operator, (alike, *arguments[1:]), named)
            else:
                operator(alike, *arguments[1:], **named)

    if check_alike is not None:
        handlers[check] = check_mixed


# ---- The order of collective calls under torch.compile ----

_ORDERED = _find("torch._library.effects.EffectType.ORDERED")
_has_effects = _ORDERED is not None and hasattr(torch.library.Library, "_register_effectful_op")
_TO_KEEP_ORDER = "to keep a compiled graph's collective calls in order"


def declare_ordered(library: torch.library.Library, name: str) -> None:
    """Makes an operator an ordered effect. If torch cannot, `keep_in_order` raises."""
    if _has_effects:
        library._register_effectful_op(name, _ORDERED)


def keep_in_order(operator: Any) -> None:
    """Gives an ordered operator an Inductor lowering that notes the order. Call it while tracing.

    Inductor notes the order of effectful operators under their buffers' names, but its scheduler
    looks under their operations' names (torch 2.11 to 2.13). So it may swap two independent calls
    to save memory, and ranks with different token counts may decide differently.
    """
    if not _has_effects:
        raise _unavailable("torch.library.Library._register_effectful_op", _TO_KEEP_ORDER)
    lowering = sys.modules.get("torch._inductor.lowering")  # importing it takes seconds
    if lowering is None:
        return
    for name in ("lowerings", "fallback_handler", "V"):
        if not hasattr(lowering, name):
            raise _unavailable(f"torch._inductor.lowering.{name}", _TO_KEEP_ORDER)
    if operator in lowering.lowerings:
        return
    call_as_it_is = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*arguments: Any) -> Any:
        graph = lowering.V.graph
        for name in ("operations", "effectful_ops"):
            if not hasattr(graph, name):
                raise _unavailable(f"torch._inductor.graph.GraphLowering.{name}", _TO_KEEP_ORDER)
        first = len(graph.operations)
        result = call_as_it_is(*arguments)
        previous = graph.effectful_ops.get(_ORDERED)
        if previous is not None and hasattr(graph, "additional_star_deps"):
            name = graph.operations[first].get_operation_name()
            graph.additional_star_deps[name].add(previous.get_name())
        return result

    lowering.lowerings[operator] = lower


# ---- Failures while torch.compile traces ----

_watched_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def on_failed_trace(action: Callable[[], None]) -> None:
    """Runs `action` if the `fullgraph=True` trace under way fails. Only a trace's first counts.

    Other traces are left alone, since torch runs their code eagerly where it cannot trace it. If
    torch lacks a name, nothing runs, which turns the peers' `PeerError` into a time-out.
    """
    if "torch._dynamo.symbolic_convert" not in sys.modules:
        return
    tracer = _find("torch._dynamo.symbolic_convert.tls.current_tx")
    restart = _find("torch._dynamo.exc.RestartAnalysis")
    add_hook = getattr(getattr(tracer, "output", None), "add_cleanup_hook", None)
    whole = getattr(tracer, "one_graph", False) and not getattr(tracer, "export", False)
    if not whole or restart is None or add_hook is None or tracer in _watched_traces:
        return
    _watched_traces.add(tracer)
    handled = sys.exc_info()[1]  # the compiled function may be called from an `except` block

    def end_trace() -> None:
        error = sys.exc_info()[1]
        if error is not None and error is not handled and not isinstance(error, restart):
            action()

    add_hook(end_trace)
