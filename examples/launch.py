"""What the examples share: joining the ranks that torchrun started."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def add_device_option(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)


def join(device_type: str) -> torch.device:
    """Gives this rank's device. Without torchrun, there is a single rank."""
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % max(gpus, 1))
        torch.cuda.set_device(device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus:  # NCCL needs a GPU for each rank
            backend = "nccl"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    return device


def mesh(device: torch.device) -> DeviceMesh:
    """Splits the experts among all ranks, over the backend that `join` chose."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("ep",))
