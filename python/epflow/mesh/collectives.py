"""Collectives over a mesh's process groups, with a group's deadline."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import _step_gather
from .._deadline import Deadline, wait
from ..group import Group

_BUCKET_BYTES = 32 << 20


def barrier(group: Group, *terms: object) -> None:
    """Returns once the group's ranks are all here with the same terms, or raises.

    It goes before each use of a process group. Those pair any two calls, and cannot take one back.
    """
    _step_gather.barrier(group, repr(terms))


def groups_with_copies(tensor: Tensor | None, mesh: DeviceMesh) -> tuple[dist.ProcessGroup, ...]:
    """The process groups along which ranks hold the same tensor, or the same part of a DTensor."""
    groups = [group for group in mesh.get_all_groups() if group.size() > 1]
    if isinstance(tensor, DTensor):
        spanned = set(tensor.device_mesh.mesh.flatten().tolist())
        return tuple(g for g in groups if not spanned.issuperset(dist.get_process_group_ranks(g)))
    return tuple(groups)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    sizes: dict[tuple[torch.dtype, torch.device], int] = {}
    for tensor in tensors:
        if tensor.nbytes >= _BUCKET_BYTES:
            yield [tensor]
        elif tensor.nbytes:
            kind = (tensor.dtype, tensor.device)
            filling.setdefault(kind, []).append(tensor)
            sizes[kind] = sizes.get(kind, 0) + tensor.nbytes
            if sizes[kind] >= _BUCKET_BYTES:
                del sizes[kind]
                yield filling.pop(kind)
    yield from filling.values()


def _flatten(bucket: Sequence[Tensor]) -> Tensor:
    flat = [tensor.reshape(-1) for tensor in bucket]
    return flat[0].contiguous() if len(flat) == 1 else torch.cat(flat)


def _unflatten(flat: Tensor, bucket: Sequence[Tensor]) -> None:
    for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
        if part.data_ptr() != tensor.data_ptr():
            tensor.copy_(part.view(tensor.shape))


def all_reduce(
    tensor: Tensor, groups: Iterable[dist.ProcessGroup], deadline: Deadline, what: str
) -> Tensor:
    """Sums in place."""
    for group in groups:
        wait(dist.all_reduce(tensor, group=group, async_op=True), deadline, what)
    return tensor


def average(
    tensors: Iterable[Tensor], groups: Sequence[dist.ProcessGroup], deadline: Deadline, what: str
) -> None:
    for bucket in _buckets(tensors) if groups else ():
        flat = _flatten(bucket)
        for group in groups:
            all_reduce(flat.div_(group.size()), [group], deadline, what)
        _unflatten(flat, bucket)


def broadcast(
    tensors: Iterable[Tensor], groups: Sequence[dist.ProcessGroup], deadline: Deadline, what: str
) -> None:
    """Gives all ranks the first one's values."""
    for bucket in _buckets(tensors) if groups else ():
        flat = _flatten(bucket)
        for group in groups:
            work = dist.broadcast(flat.view(torch.uint8), group=group, group_src=0, async_op=True)
            wait(work, deadline, what)
        _unflatten(flat, bucket)
