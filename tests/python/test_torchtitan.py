"""torchtitan's DeepEP functions against a dense reference. These skip without torchtitan."""

import importlib.util
import sys
import types

import pytest
import torch

from deep_ep_cases import Step
from engine_cases import needs
from engine_ranks import engine_fixtures

pytestmark = needs("torchtitan")
RANKS, TOKENS = 4, 12
REGION = {"remat_region_name": "region", "recompute": False}


def load(peers, device):
    # The packages around that one module need a newer torch, so their __init__ files are skipped.
    folder = importlib.util.find_spec("torchtitan").submodule_search_locations[0]
    for name, path in (("torchtitan", folder), ("torchtitan.distributed", f"{folder}/distributed")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    if not hasattr(torch.library, "EffectType"):  # which only graph tracing reads
        torch.library.EffectType = types.SimpleNamespace(ORDERED=None)
        torch.library.Library._register_effectful_op = lambda *_: None
    register = torch.library.impl
    if device.type == "cpu":
        torch.library.impl = lambda library, name, key: register(library, name, "CPU")
    from torchtitan.distributed.deepep import deepep

    torch.library.impl = register
    deepep.get_buffer(peers, hidden=512, num_max_tokens_per_rank=TOKENS, num_topk=3)


engine_pools, in_torchtitan = engine_fixtures(RANKS, load)


def layer(step, x, weights, **options):
    from torchtitan.distributed.deepep import deepep

    rows, counts, state = deepep.dispatch_tokens(
        x, step.ids, weights, step.local, step.experts, num_tokens_per_rank=TOKENS, **REGION,
        **options,
    )  # fmt: skip
    places = torch.arange(len(rows), device=step.device)
    local = torch.bucketize(places, counts.cumsum(0), right=True)
    results = rows * step.gain(local + step.first).to(rows.dtype)[:, None]
    y = deepep.combine_tokens(results, state, **REGION)
    deepep.sync_combine()
    return y


def assert_near(actual, expected):
    assert (actual.float().cpu() - expected).norm() < 0.02 * expected.float().norm()


def training(peers, device):
    step = Step(peers, device, tokens=TOKENS)
    inputs = [each.clone().requires_grad_() for each in (step.x, step.weights)]
    dense = [each.clone().requires_grad_() for each in (step.own.x, step.own.weights)]
    y, expected = layer(step, *inputs), step.answer(*dense)
    gradient = torch.randn(y.shape).bfloat16()
    y.backward(gradient.to(device))
    expected.backward(gradient.float())
    assert_near(y, expected)
    for ours, theirs in zip(inputs, dense, strict=True):
        assert_near(ours.grad, theirs.grad)


@torch.no_grad()
def inference(peers, device):
    step = Step(peers, device, tokens=TOKENS)
    assert_near(layer(step, step.x, step.weights, cuda_graph_compatible=True), step.answer())
    if device.type == "cuda":
        graph, other = torch.cuda.CUDAGraph(), Step(peers, device, seed=1, tokens=TOKENS)
        with torch.cuda.graph(graph):
            y = layer(step, step.x, step.weights, cuda_graph_compatible=True)
        for name in ("x", "ids", "weights"):
            getattr(step, name).copy_(getattr(other, name))
        graph.replay()
        assert_near(y, other.answer())


@pytest.mark.parametrize("use", [training, inference])
def test_its_functions_equal_a_dense_layer(in_torchtitan, use):
    in_torchtitan(use)
