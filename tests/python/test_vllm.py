"""The plug-in in vLLM's own classes, on the CPU in separate processes. These skip without vLLM."""

import os

import pytest
import torch

from engine_cases import LOADS, needs, switch_on
from epflow import balance
from rank_pool import RankPool

pytestmark = needs("vllm")


def load(peers, folder):
    switch_on("EPFLOW_VLLM", folder)
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    pool = RankPool()

    def run(ranks, function, *arguments):
        pool.run(ranks, load, tmp_path_factory.mktemp("vllm"))
        return pool.run(ranks, function, *arguments)

    yield run
    pool.stop()


def policy(peers):
    from vllm.config import ParallelConfig
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats
    from vllm.distributed.eplb.policy_process import EplbPolicyProcess

    chosen = EplbState(ParallelConfig(), torch.device("cpu")).policy
    stats, old = EplbStats(LOADS.int(), 20, 4, 2, 4), torch.arange(20).repeat(3, 1) % 16
    ours = chosen.rebalance_experts(stats, old)
    theirs = DefaultEplbPolicy().rebalance_experts(stats, old)
    expected = balance.plan(LOADS, 20, 4, groups=4, nodes=2, previous=old)
    assert torch.equal(ours, expected.slot_to_expert) and ours.dtype == theirs.dtype
    assert expected.balance.mean() < balance.measure(LOADS, theirs, 4).balance.mean() * 1.005
    assert (ours != old).sum() < (theirs != old).sum()

    process = EplbPolicyProcess(chosen, timeout=200)  # where asynchronous rebalancing plans
    try:
        assert torch.equal(process.rebalance_experts(stats, old), ours)
    finally:
        process.close()


def test_eplb_plans_with_epflow(in_vllm):
    in_vllm(1, policy)


def declared(peers):
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    assert envs.compile_factors()["EPFLOW_VLLM"] == "1" and "EPFLOW_VLLM" in get_env_vars_to_copy()


def test_the_setting_reaches_workers_and_the_compile_cache(in_vllm):
    in_vllm(1, declared)


def unlisted_size(peers, hidden):
    import deep_ep
    from vllm.model_executor.layers.fused_moe import config, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ll

    stages = deepep_ll.DeepEPLLPrepareAndFinalize(deep_ep.Buffer(peers), 8, peers.size())
    assert stages.maybe_roundup_layer_hidden_size(hidden) == hidden
    torch.manual_seed(peers.rank())
    x, (weights, ids) = torch.randn(5, hidden).bfloat16(), torch.rand(5, 4).topk(2)
    plain = config.FusedMoEQuantConfig.make()
    rows, *_ = stages.prepare(x, weights, ids, 4, None, False, plain)
    factors = 2 ** (2 * peers.rank() + torch.arange(2))[:, None, None]
    y, reduce = torch.empty_like(x), topk_weight_and_reduce.TopKWeightAndReduceDelegate()
    stages.finalize(y, rows * factors, weights, ids, False, reduce)
    torch.testing.assert_close(y, (x * (weights * 2**ids).sum(1, keepdim=True)).bfloat16())


@pytest.mark.parametrize("hidden", [1152, 16384])
def test_low_latency_takes_unlisted_sizes(in_vllm, hidden):
    in_vllm(2, unlisted_size, hidden)
