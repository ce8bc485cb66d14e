"""vLLM's stages for DeepEP V2 against a dense reference, on the CPU. These skip without vLLM."""

import os

import pytest
import torch

from deep_ep_cases import Step
from engine_cases import needs
from engine_ranks import engine_fixtures

pytestmark = needs("vllm")


def load(peers, device):
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


engine_pools, in_vllm = engine_fixtures(2, load)


def stages_of_a_layer(peers, device):
    import deep_ep
    from vllm.model_executor.layers.fused_moe import config, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    buffer = deep_ep.ElasticBuffer(
        peers, num_max_tokens_per_rank=1024, hidden=512, num_topk=3, allow_multiple_reduction=False
    )
    stages = deepep_v2.DeepEPV2PrepareAndFinalize(buffer, 2, 2, 4 * peers.rank(), 8, 3)
    stages.defer_globalize = True  # which is a Triton kernel
    plain, reduced = (
        config.FusedMoEQuantConfig.make(),
        topk_weight_and_reduce.TopKWeightAndReduceNoOP(),
    )
    # Rank 1 has 3 tokens fewer, and vLLM rounds both counts up to the same power of two.
    for tokens in (1000, 8):
        step = Step(peers, device, tokens=tokens)
        rows, _, _, ids, weights = stages.prepare(
            step.x, step.weights, step.ids, step.experts, None, False, plain
        )
        results, y = step.by_token_experts(rows, ids, weights), torch.empty_like(step.x)
        stages.finalize_async(y, results, weights, ids, False, reduced)()
        step.check(y)
    assert [group.max_tokens for group in buffer.runtime.groups] == [0, 512]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_prepare_and_finalize_equal_a_dense_layer(in_vllm):
    in_vllm(stages_of_a_layer)
