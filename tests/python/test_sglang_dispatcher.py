"""SGLang's DeepEP V2 dispatcher against a dense reference. These skip without SGLang."""

from types import SimpleNamespace

import pytest
import torch

from deep_ep_cases import Step, dequantize, quantize
from engine_cases import needs
from engine_ranks import engine_fixtures

pytestmark = needs("sglang")


def load(peers, device):
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    # No server has published its arguments or its topology.
    deepep_v2._get_allow_hybrid_mode = lambda: True
    deepep_v2.get_parallel = lambda: SimpleNamespace(attn_dp_size=peers.size())
    # Its own quantiser is a kernel for newer torch.
    deepep_v2.sglang_per_token_group_quant_fp8 = lambda x, *_, **__: quantize(x)


engine_pools, in_sglang = engine_fixtures(2, load)


def layer(dispatcher, step):
    from sglang.srt.layers.moe.token_dispatcher.deepep_v2 import DeepEPv2CombineInput

    got = dispatcher.dispatch(step.x, SimpleNamespace(topk_weights=step.weights, topk_ids=step.ids))
    rows, weights = got.hidden_states, got.topk_weights
    if got.hidden_states_scale is not None:
        rows = dequantize(rows, got.hidden_states_scale)
    if got.is_expanded:
        places = torch.arange(len(rows), dtype=torch.int32, device=step.device)
        local = torch.bucketize(places, got.psum_num_recv_tokens_per_expert, right=True)
        results = (rows.float() * (step.gain(local + step.first) * weights)[:, None]).bfloat16()
    else:
        results = step.by_token_experts(rows, got.topk_ids, weights)
    return dispatcher.combine(DeepEPv2CombineInput(results, weights))


def steps(peers, device, fp8):
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    dispatcher = deepep_v2.DeepEPv2Dispatcher(peers, 3, 8, 4, 512, torch.bfloat16, fp8)
    # With 3 tokens on rank 0, rank 1 has none.
    for prefill, expanded in ((True, True), (True, False), (False, True)):
        set_is_extend_in_batch(prefill)
        dispatcher._impl._prefill_expand_enabled = expanded
        for tokens in (3, 128):
            step = Step(peers, device, tokens=tokens)
            step.check(layer(dispatcher, step), quantized=fp8)
    groups = deepep_v2.DeepEPv2Buffer._state().buffer.runtime.groups
    assert [group.max_tokens for group in groups] == [0, 128]
    if device.type == "cuda":
        graph, other = torch.cuda.CUDAGraph(), Step(peers, device, seed=1, tokens=128)
        with torch.cuda.graph(graph):
            y = layer(dispatcher, step)
        for name in ("x", "ids", "weights"):
            getattr(step, name).copy_(getattr(other, name))
        graph.replay()
        other.check(y, quantized=fp8)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_prefill_and_decode_equal_a_dense_layer(in_sglang, fp8):
    in_sglang(steps, fp8)
