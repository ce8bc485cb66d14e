"""Keeps torch's DistributedDataParallel away from the experts, however deep they are wrapped."""

import functools
import warnings

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ._torch_private import ignore_in_started_ddp
from .errors import MESH_ADVICE, ArgumentError
from .group import Group
from .marks import split_parameters
from .mesh.optimizers import note_averaged

# On an expert's parameter whose gradient a hook divides by the number of ranks.
_DIVIDED_MARK = "_epflow_divided"


def is_divided(parameter: Tensor) -> bool:
    return hasattr(parameter, _DIVIDED_MARK)


def divide_gradient(parameter: Tensor, ranks: int) -> None:
    if not is_divided(parameter):
        setattr(parameter, _DIVIDED_MARK, True)
        parameter.register_hook(lambda gradient: gradient / ranks)


def _spans_experts(wrapper: DistributedDataParallel, group: Group) -> bool:
    """False for a wrapper over ranks that hold the same experts."""
    peers = group.process_group
    if group.mesh is not None:
        return True
    if peers is not None and not isinstance(peers, dist.ProcessGroup):
        return False
    ours = dist.get_process_group_ranks(peers or dist.group.WORLD)
    return len(set(ours) & set(dist.get_process_group_ranks(wrapper.process_group))) > 1


def _on_wrap(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP's constructor takes its module before it broadcasts the first rank's parameters."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    split = list(split_parameters(model))
    kept_out = [each for each in split if _spans_experts(wrapper, each[2])]
    if not kept_out:
        return
    experts = {id(parameter) for _, parameter, _ in kept_out}
    named = list(model.named_parameters(remove_duplicate=False))
    ignore_in_started_ddp(wrapper, [name for name, each in named if id(each) in experts])
    meshes = [group.mesh for _, each, group in kept_out if group.mesh and each.requires_grad]
    if any(mesh.size() < wrapper.process_group.size() for mesh in meshes):
        raise ArgumentError(
            f"DistributedDataParallel has {wrapper.process_group.size()} ranks, but the experts' "
            f"gradients are averaged over the mesh's {meshes[0].size()}; give parallelize(model, "
            "mesh) the whole mesh, and leave DistributedDataParallel out"
        )
    if any(group.mesh is not None for _, _, group in kept_out):
        note_averaged(model.parameters(), wrapper.process_group.size())
    elif any(each.requires_grad and not is_divided(each) for _, each, _ in kept_out):
        warnings.warn(
            "DistributedDataParallel leaves the experts alone, so their gradients are the sum over "
            "the ranks, and torch's clipping sees only this rank's. Unless you allow for both, use "
            f"epflow.distributed_data_parallel and clip_grad_norm_, or {MESH_ADVICE}",
            RuntimeWarning,
            stacklevel=4,
        )


@functools.cache
def watch_ddp() -> None:
    register_module_module_registration_hook(_on_wrap)
