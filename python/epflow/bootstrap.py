"""The bootstrap: the all-gather through which ranks create a group."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._deadline import Deadline
from ._deadline import wait as wait
from ._store_gather import StoreAllGather
from .errors import ArgumentError

_SETUP_SECONDS = 30.0


@dataclass(frozen=True)
class Bootstrap:
    """Any all-gather, for ranks that have no torch.distributed process group.

    `allgather` takes this rank's bytes, and returns those of all ranks, joined in rank order.
    epflow cannot end a wait in it, so it should keep a deadline of its own.
    """

    rank: int
    ranks: int
    allgather: Callable[[bytes], bytes]


Peers: TypeAlias = "dist.ProcessGroup | DeviceMesh | Bootstrap | None"


def expert_group(peers: Peers) -> "dist.ProcessGroup | Bootstrap | None":
    """Gives the process group of a mesh's dimension "ep", and other peers as they are."""
    if not isinstance(peers, DeviceMesh):
        return peers
    if "ep" not in (peers.mesh_dim_names or ()):
        raise ArgumentError(
            f"mesh has the dimensions {peers.mesh_dim_names}; one must be named 'ep', as in "
            "init_device_mesh(device_type, (ranks,), mesh_dim_names=('ep',))"
        )
    if peers.get_coordinate() is None:
        raise ArgumentError(f"mesh does not hold this rank, {dist.get_rank()}")
    return peers.get_group("ep")


def to_bootstrap(peers: Peers, device: torch.device) -> Bootstrap:
    """None stands for the default process group, or for one rank if there is none.

    The all-gather uses the process group's store, whatever `device` the steps run on.
    """
    peers = expert_group(peers)
    if isinstance(peers, Bootstrap):
        return peers
    if peers is None and not (dist.is_available() and dist.is_initialized()):
        return Bootstrap(0, 1, bytes)
    if peers is not None and not isinstance(peers, dist.ProcessGroup):
        raise TypeError(
            f"process_group is {peers!r}; it must be a process group that holds this rank, "
            "a DeviceMesh, an epflow.Bootstrap or None"
        )
    group = dist.group.WORLD if peers is None else peers
    assert group is not None
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if dist.get_backend(group) == "mpi":  # which has no store
        return Bootstrap(rank, ranks, functools.partial(_gather_by_collective, group))
    # Groups that are split from one may share a name, and so a prefix in the store.
    members = hashlib.blake2b(repr(dist.get_process_group_ranks(group)).encode(), digest_size=8)
    prefix = f"epflow/{members.hexdigest()}"
    store: Any = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
    return Bootstrap(rank, ranks, StoreAllGather(store, rank, ranks, hosts=dist.get_rank() == 0))


def _gather_by_collective(group: "dist.ProcessGroup", mine: bytes) -> bytes:
    part = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
    parts = [torch.empty_like(part) for _ in range(group.size())]
    work = dist.all_gather(parts, part, group=group, async_op=True)
    wait(work, Deadline().for_start(), "reach the other ranks")
    return torch.cat(parts).numpy().tobytes()


def allgather_for(
    bootstrap: Bootstrap, purpose: str, deadline: Deadline, limit: Callable[[Deadline], float]
) -> Callable[[bytes], bytes]:
    """The all-gather of one collective call. A caller's own has whatever deadline it keeps."""
    if isinstance(bootstrap.allgather, StoreAllGather):
        return bootstrap.allgather.for_call(purpose, deadline, limit)
    return bootstrap.allgather


def allgather_for_creation(
    bootstrap: Bootstrap, purpose: str, deadline: Deadline
) -> Callable[[bytes], bytes]:
    """Once all ranks have come, they map memory and connect, which a short timeout must not end."""
    all_arrived = False

    def limit(deadline: Deadline) -> float:
        return max(deadline.for_start(), _SETUP_SECONDS if all_arrived else 0)

    def allgather(mine: bytes) -> bytes:
        nonlocal all_arrived
        gathered, all_arrived = gather(mine), True
        return gathered

    gather = allgather_for(bootstrap, purpose, deadline, limit)
    return allgather


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Gives the device as a tensor on it would report it."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ArgumentError(f"device is {device}; it must be the CPU or a CUDA device")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
