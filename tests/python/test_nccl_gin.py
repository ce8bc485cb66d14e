"""A group on NCCL's GIN, over the RMA plug-in of tests/networks, which a C build makes.

Name that build's folder in EPFLOW_PLUGIN_PATH.
"""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from epflow import _native, errors
from exchange_cases import assert_close, batch_of, expected_output, make_group, run_experts

LOST, FIRST_LOST_EXPERT = 2, 7
RMA_PLUGIN = Path(os.environ.get("EPFLOW_PLUGIN_PATH", "")) / "libepflow-test-rma.so"
SETTINGS = {
    "NCCL_RMA_PLUGIN": str(RMA_PLUGIN), "NCCL_CUMEM_ENABLE": "1", "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0",
}  # fmt: skip


def round_trip(group, batch, **options):
    """Loading a kernel of torch's waits for the GPU, and holds up the plug-in's copies meanwhile.

    So torch gets the GPU only between the calls.
    """
    rows, handle = group.dispatch(*batch, layout="packed", **options)
    group.synchronize()
    output = group.combine(run_experts(group, rows, handle), handle)
    group.synchronize()
    return output


def lose_a_rank(peers, device):
    node = 1 + (peers.rank() > 0)
    with (
        mock.patch.dict(os.environ, SETTINGS),
        make_group(peers, device, transport="nccl_gin", node=node) as group,
    ):
        assert group.transport == "nccl_gin"
        mine = batch_of(group.rank, device)
        for low_latency in (False, True):
            assert_close(round_trip(group, mine, low_latency=low_latency), expected_output(mine))
        dist.barrier(peers)
        if group.rank != LOST:
            group.set_timeout(0.5)
            with pytest.raises(errors.TimeoutError, match=f"rank {LOST} stayed"):
                round_trip(group, mine, low_latency=True)
            assert group.mask() == [LOST]
            group.set_timeout(60)
            kept = mine._replace(ids=mine.ids.masked_fill(mine.ids >= FIRST_LOST_EXPERT, -1))
            for low_latency in (False, True):
                output = round_trip(group, mine, low_latency=low_latency)
                assert_close(output, expected_output(kept))
        dist.barrier(peers)
        if group.rank == LOST:
            with pytest.raises(errors.AbortedError, match="has been masked"):
                group.mask()


def test_survivors_of_two_nodes_mask_a_rank(on_ranks, cuda):
    if reason := dict(_native.transports())["nccl_gin"]:
        pytest.skip(reason)
    if not RMA_PLUGIN.exists():
        pytest.skip("EPFLOW_PLUGIN_PATH names no folder with the tests' RMA plug-in")
    on_ranks(3, lose_a_rank, cuda)
