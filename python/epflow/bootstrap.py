"""How the ranks of a group meet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._deadline import wait as wait
from .errors import ArgumentError


@dataclass(frozen=True)
class Bootstrap:
    """Any all-gather, for ranks that have no torch.distributed process group.

    `allgather` takes this rank's bytes, and returns those of all ranks, joined in rank order.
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
    """None stands for the default process group, or for one rank if there is none."""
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
    ranks = dist.get_world_size(peers)
    backends = dist.get_backend_config(peers)
    if "cpu:" in backends:
        device = torch.device("cpu")
    elif device.type != "cuda":
        device = resolve_device("cuda")

    def allgather(mine: bytes) -> bytes:
        part = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)
        parts = [torch.empty_like(part) for _ in range(ranks)]
        dist.all_gather(parts, part, group=peers)
        return torch.cat(parts).cpu().numpy().tobytes()

    return Bootstrap(dist.get_rank(peers), ranks, allgather)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Gives the device as a tensor on it would report it."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ArgumentError(f"device is {device}; it must be the CPU or a CUDA device")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
