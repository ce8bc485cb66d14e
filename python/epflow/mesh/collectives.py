"""Collectives over a mesh's process groups, with a group's deadline."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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


def _run(
    start: Callable[[dist.ProcessGroup | None], Any], peers: Sequence[dist.ProcessGroup | None],
    group: Group, what: str, deadline: Deadline,
) -> None:  # fmt: skip
    """Nothing that could fail, such as an allocation, stands between the barrier and the start."""
    barrier(group, what)
    for each in peers:
        wait(start(each), deadline, what)


def all_reduce(
    tensor: Tensor, peers: Sequence[dist.ProcessGroup | None], group: Group, what: str
) -> Tensor:
    """Sums in place, over one process group after another. None is the default one."""

    def start(each: dist.ProcessGroup | None) -> Any:
        return dist.all_reduce(tensor, group=each, async_op=True)

    _run(start, peers, group, what, group._deadline)
    return tensor


def average(
    tensors: Iterable[Tensor], peers: Sequence[dist.ProcessGroup], group: Group, what: str
) -> None:
    ranks = math.prod(each.size() for each in peers)
    for bucket in _buckets(tensors):
        _unflatten(all_reduce(_flatten(bucket).div_(ranks), peers, group, what), bucket)


def broadcast(
    tensors: Iterable[Tensor], peers: Sequence[dist.ProcessGroup], group: Group, what: str
) -> None:
    """Gives all ranks the first one's values. Other groups along "ep" may still be loading."""
    for bucket in _buckets(tensors):
        flat = _flatten(bucket)
        start = functools.partial(_start_broadcast, flat.view(torch.uint8))
        _run(start, peers, group, what, Deadline(group._deadline.for_start()))
        _unflatten(flat, bucket)


def _start_broadcast(tensor: Tensor, peers: dist.ProcessGroup | None) -> Any:
    return dist.broadcast(tensor, group=peers, group_src=0, async_op=True)
