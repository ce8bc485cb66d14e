"""Keeps the copies of a model's parameters equal, as DistributedDataParallel does without DTensors.

Parameters are looked up at each pass, so adapters and FSDP may come before or after.
"""

import contextlib
import copy
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.nn.modules.module import register_module_module_registration_hook

from .. import _torch_private
from .._ops import _define
from .._optimizer_steps import barrier_after_backward
from ..errors import ArgumentError
from ..group import Group
from . import collectives, optimizers
from .tensors import local_part

# On a model, and on the modules that wrap it.
_MARK = "_epflow_data_parallel"
# On a tensor: the shape at which its copies were made equal, which resizing embeddings changes. A
# weak set cannot stand in for it, since `Module.to` refuses DTensors that have weak references.
_EQUAL_MARK = "_epflow_equal"
# On a parameter: the key of the instance that its hook tells of a backward pass.
_HOOK_MARK = "_epflow_hooked"

_Groups = tuple[dist.ProcessGroup, ...]


class DataParallel:
    """Averages a model's gradients over a mesh at the end of each backward pass."""

    by_key: ClassVar[weakref.WeakValueDictionary[int, "DataParallel"]] = (
        weakref.WeakValueDictionary()
    )
    # torch.compile would specialise on 0 and 1.
    _keys = itertools.count(2)

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.model, self.group = model, group
        self._syncs, self._entries = True, [model]
        self._start()
        _install_hooks()
        _torch_private.allow_mixed_tensors()

    def _start(self) -> None:
        self._key = DynamicInt(next(self._keys))
        self.by_key[int(self._key)] = self
        # The model's wrappers that have been called since the last average.
        self._wrappers: dict[int, nn.Module] = {}
        # Autograd's engine holds the callback, and drops it if the backward pass fails.
        self._queued: Callable[[], object] | None = None
        self._has_averaged = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel":
        if not any(id(entry) in memo for entry in self._entries):
            raise ArgumentError(
                "a part of a model on a mesh cannot be copied alone; copy the whole model, or copy "
                "the part before parallelize"
            )
        twin = memo[id(self)] = copy.copy(self)
        twin.model, twin._entries = copy.deepcopy((self.model, self._entries), memo)
        twin._syncs = True
        twin._start()
        return twin

    def take_over(self, modules: Iterable[nn.Module]) -> None:
        """Also covers what is added to the model later, and the modules that will wrap it.

        Args:
            modules: Those through which a forward pass may enter the model.
        """
        for module in modules:
            self._watch(module)
            self._entries.append(module)
        self._hook(_torch_private.optimized_parameters([self.model]))
        if not hasattr(self.model, "no_sync"):
            self.model.no_sync = self.no_sync  # type: ignore[assignment]

    def _watch(self, module: nn.Module) -> None:
        vars(module)[_MARK] = self
        module.register_forward_pre_hook(self._before_forward)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate; the next one outside averages the sum."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def _before_forward(self, module: nn.Module, arguments: object) -> None:
        if torch.is_grad_enabled():
            self._begin_pass(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_pass(self, module: nn.Module) -> None:
        _torch_private.allow_mixed_tensors()
        if not _torch_private.is_in_backward():
            self._wrappers[id(module)] = module
            parameters = _torch_private.optimized_parameters([module])
            self.broadcast_new(parameters)
            self._hook(parameters)

    def _hook(self, parameters: Iterable[Tensor]) -> None:
        """A backward pass may cross no MoE layer, as that of a head on detached features does."""
        assert self.group.mesh is not None
        key = int(self._key)  # a DynamicInt is slow to compare
        for parameter in parameters:
            if getattr(parameter, _HOOK_MARK, None) != key and parameter.is_floating_point():
                setattr(parameter, _HOOK_MARK, key)
                optimizers.note_averaged([parameter], self.group.mesh.size())
                # A frozen parameter may be thawed later.
                learns = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
                parameter.requires_grad_(learns)

    def _require_order(self, meshes: Iterable[DeviceMesh]) -> None:
        assert self.group.mesh is not None
        ours = self.group.mesh.mesh_dim_names or ()
        for mesh in meshes:
            places = [ours.index(name) for name in mesh.mesh_dim_names or () if name in ours]
            if places != sorted(places):
                raise ArgumentError(f"mesh has the dimensions {ours}; for FSDP, put 'ep' last")

    def _warn_of_other_ranks(self, parameters: Iterable[Tensor]) -> None:
        """Only a warning, since the others may be pipeline stages."""
        assert self.group.mesh is not None
        ours = set(self.group.mesh.mesh.flatten().tolist())
        for mesh in {getattr(each, "device_mesh", self.group.mesh) for each in parameters}:
            if len(ours) < dist.get_world_size() and ours.issuperset(mesh.mesh.flatten().tolist()):
                warnings.warn(
                    f"gradients are averaged over the mesh's {len(ours)} ranks, of "
                    f"{dist.get_world_size()} in all. If other ranks hold the same model, they "
                    "train apart; give parallelize(model, mesh) the whole mesh, not mesh['ep']",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return

    def _by_groups(self, tensors: Iterable[Tensor]) -> dict[_Groups, list[Tensor]]:
        assert self.group.mesh is not None
        by_mesh: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            by_mesh.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
        by_groups: dict[_Groups, list[Tensor]] = {}
        for alike in by_mesh.values():
            if groups := collectives.groups_with_copies(alike[0], self.group.mesh):
                by_groups.setdefault(groups, []).extend(alike)
        return by_groups

    def note_equal(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            setattr(tensor, _EQUAL_MARK, tensor.shape)

    @torch.no_grad()
    def broadcast_new(self, tensors: Iterable[Tensor]) -> None:
        """Gives the copies of tensors that it has not seen the first rank's values. Collective."""
        new = [t for t in tensors if getattr(t, _EQUAL_MARK, None) != t.shape and not t.is_meta]
        self._require_order({each.device_mesh for each in new if isinstance(each, DTensor)})
        if by_groups := self._by_groups(new):
            collectives.barrier(self.group, "broadcast", [each.shape for each in new])
        for groups, alike in by_groups.items():
            parts = [local_part(each).data for each in alike]
            collectives.broadcast(parts, groups, self.group, "broadcast new parameters")
        self.note_equal(new)

    def average_after_backward(self, output: Tensor) -> Tensor:
        """Takes a layer's output, and gives the tensor to use in its place."""
        if not output.requires_grad:
            return output
        if is_compiling():
            marked: Tensor = torch.ops.epflow.average_after_backward(output, self._key)
            return marked
        self._note_layer()
        output.register_hook(self._on_gradient)
        return output

    def _on_gradient(self, gradient: Tensor) -> None:
        self._note_layer()

    def _note_layer(self) -> None:
        """Queues the average, once in a backward pass.

        A reentrant checkpoint's recomputation comes here before its inner backward pass does, so
        it is the outermost pass that gets the callback.
        """
        if not _torch_private.is_in_backward():
            self._queued = None
        elif self._queued is None or self._queued() is None:
            # Queued again from the first callback, to follow those in which FSDP and DDP finish.
            callback = functools.partial(_torch_private.after_backward, self._end_backward)
            self._queued = weakref.ref(callback)
            _torch_private.after_backward(callback)

    def _end_backward(self) -> None:
        self._queued = None
        if self._syncs:
            modules = [self.model, *self._wrappers.values()]
            self._wrappers.clear()
            self.average(modules)

    @torch.no_grad()
    def average(self, modules: Sequence[nn.Module]) -> None:
        """Collective. Gradients that are equal already stay as they are, so they may accumulate."""
        group, what = self.group, "average the gradients"
        assert group.mesh is not None
        learning = [p for p in _torch_private.optimized_parameters(modules) if p.requires_grad]
        optimizers.note_averaged(learning, group.mesh.size())
        if not self._has_averaged:
            self._has_averaged = True
            self._warn_of_other_ranks(learning)
        # Even with nothing to average, no rank should step after another's pass has failed.
        barrier_after_backward(self.model, group, learning, [each.numel() for each in learning])
        for groups, alike in self._by_groups(learning).items():
            if any(each.grad is not None and each.grad.is_sparse for each in alike):
                raise ArgumentError("a gradient is sparse; under a mesh all must be dense")
            # As in one process, a parameter that no rank has used keeps its gradient of None.
            uses = torch.tensor([each.grad is not None for each in alike], device=group.device)
            uses = collectives.all_reduce(uses.int(), groups, group, what)
            gradients = []
            for parameter in itertools.compress(alike, uses.tolist()):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(local_part(parameter.grad))
            collectives.average(gradients, groups, group, what)


def data_parallel_of(model: nn.Module) -> DataParallel | None:
    """Finds what `parallelize(model, mesh)` has set up, also through wrappers."""
    found = (vars(module).get(_MARK) for module in model.modules())
    return next(filter(None, found), None)


def _average_after_backward(output: Tensor, key: int) -> Tensor:
    DataParallel.by_key[key]._note_layer()
    return output.clone()


def _save_key(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.key = inputs[1]


_define(
    "average_after_backward(Tensor output, SymInt key) -> Tensor",
    _average_after_backward,
    lambda output, key: torch.empty_like(output),
)
torch.library.register_autograd(
    "epflow::average_after_backward",
    lambda ctx, grad: (torch.ops.epflow.average_after_backward(grad, ctx.key), None),
    setup_context=_save_key,
)


def _watch_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A wrapper may add parameters of its own, as a value head or prompt tuning does."""
    # torch.compile's wrapper adds none, and shares its module's hooks.
    if name == _torch_private.COMPILED or child is None or _MARK in vars(parent):
        return
    if (data_parallel := vars(_torch_private.uncompiled(child)).get(_MARK)) is not None:
        data_parallel._watch(parent)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(_watch_wrapper)
    optimizers.watch_optimizers()
