"""Families of transformers whose experts or routing are unusual, and those that are refused."""

import pytest
import torch
from transformers import PreTrainedConfig

import epflow
from epflow.errors import ArgumentError, MismatchError
from family_models import build, model_class
from mesh_cases import mesh_of
from reference_models import VOCABULARY

pytestmark = pytest.mark.nccl

FORMS = ["mesh", "group"]
# For 6 experts on 2 ranks: some have two replicas, and some have left their owner.
PLAN = [5, 0, 1, 3, 2, 0, 4, 5]


def split(model, peers, form, device, rebalance=False):
    layers = sum(name.endswith(".experts.down_proj") for name in model.state_dict())
    options = {"rebalance": {"plan": [PLAN] * layers}} if rebalance else {}
    if form == "mesh":
        peers = mesh_of(peers, device)
    return epflow.parallelize(model, peers, device=device, **options)


def tokens_of(rank, length=6):
    return torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(rank))


def output_of(model, tokens):
    return model(input_ids=tokens.to(model.device), use_cache=False)[0]


def loss_of(output):
    return (output * torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)).mean()


def assert_trains_alike(model, plain, peers):
    optimizers = [torch.optim.SGD(each.train().parameters(), lr=0.5) for each in (model, plain)]
    for step in range(2):
        batches = [tokens_of(rank + 10 * step) for rank in range(peers.size())]
        expected = [output_of(plain, each) for each in batches]
        (sum(map(loss_of, expected)) / peers.size()).backward()
        output = output_of(model, batches[peers.rank()])
        torch.testing.assert_close(output.cpu(), expected[peers.rank()], rtol=1e-4, atol=1e-4)
        loss_of(output).backward()
        if epflow.group_of(model).mesh is None:
            epflow.average_gradients(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = epflow.full_state_dict(model)
    torch.testing.assert_close(state, plain.state_dict(), rtol=1e-4, atol=1e-5, check_device=False)


def _trains_alike(peers, family, form, device, rebalance):
    assert_trains_alike(split(build(family), peers, form, device, rebalance), build(family), peers)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rebalance", [False, True], ids=["fixed", "moved"])
@pytest.mark.parametrize("family", ["llama4", "ergo", "muse_spark", "hunyuan_v1_moe"])
def test_training(on_ranks, device, family, form, rebalance):
    build(family)
    on_ranks(2, _trains_alike, family, form, device, rebalance)


def _generates_alike(peers, family, form, device, rebalance):
    """One rank ends first, and then only serves its experts."""
    plain, model = build(family), split(build(family), peers, form, device, rebalance)
    tokens = tokens_of(peers.rank(), 3 + peers.rank())
    settings = {"max_new_tokens": 3 + 3 * peers.rank(), "do_sample": False}
    expected = plain.generate(input_ids=tokens, **settings)
    assert model.generate(input_ids=tokens.to(device), **settings).tolist() == expected.tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rebalance", [False, True], ids=["fixed", "moved"])
@pytest.mark.parametrize("family", ["llama4", "ergo", "hunyuan_v1_moe", "ernie4_5_vl_moe"])
def test_generate(on_ranks, device, family, form, rebalance):
    """Hunyuan's layers differ in top-k, and text skips ERNIE's experts for images."""
    build(family)
    on_ranks(2, _generates_alike, family, form, device, rebalance)


def _differs_in_images(peers):
    model = split(build("ernie4_5_vl_moe"), peers, "mesh", torch.device("cpu"))
    tokens = tokens_of(peers.rank())
    with pytest.raises(MismatchError):
        model(input_ids=tokens, moe_mm_token_type_ids=(tokens % 2 * peers.rank()).int())


def test_training_ranks_must_agree_on_the_experts_for_images(on_ranks):
    on_ranks(2, _differs_in_images)


@pytest.mark.parametrize("form", FORMS)
def test_identity_experts(on_ranks, device, form):
    model = build("longcat_flash")
    if not hasattr(model.model.layers[0].mlp.experts, "has_gate"):
        with pytest.raises(ArgumentError, match="its LongcatFlashExperts runs the experts itself"):
            epflow.parallelize(model)
        return
    on_ranks(2, _trains_alike, "longcat_flash", form, device, False)
    on_ranks(2, _generates_alike, "longcat_flash", form, device, False)


def test_the_router_tells_topk_where_the_config_does_not():
    model = build("qwen3_moe")
    for layer in model.model.layers:
        layer.mlp.experts.config = PreTrainedConfig()
    assert epflow.group_of(epflow.parallelize(model)).topk == 3


def _with_a_smaller_layer():
    model = build("qwen3_moe")
    model.model.layers[0].mlp = build("qwen3_moe", num_experts=4).model.layers[0].mlp
    return model


def _splits_the_larger_layer(peers, form, device):
    with pytest.warns(UserWarning, match="1 layers with 10 experts are split; 1 with other"):
        model = split(_with_a_smaller_layer(), peers, form, device)
    assert epflow.group_of(model).experts == 10
    assert_trains_alike(model, _with_a_smaller_layer(), peers)


@pytest.mark.parametrize("form", FORMS)
def test_layers_with_other_numbers_of_experts_stay_whole(on_ranks, device, form):
    on_ranks(2, _splits_the_larger_layer, form, device)


def test_a_block_that_a_kernel_has_replaced_is_refused():
    model = build("gpt_oss")
    block = model.model.layers[1].mlp
    # What the kernels library leaves on a module.
    block.kernel_layer_name, block.forward = "MegaBlocksMoeMLP", block.forward
    with pytest.raises(ArgumentError, match=r"GptOssMLP runs a kernel.*use_kernels=False"):
        epflow.parallelize(model)


_DBRX = {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}
REFUSED = {
    "DbrxModel": (_DBRX, "lie end to end in three matrices"),
    "DogeModel": ({"is_moe": True, "num_hidden_layers": 1}, "single rows of two embeddings"),
    "JetMoeModel": ({"num_hidden_layers": 1}, "its attention has experts too"),
    "NllbMoeModel": (
        {"encoder_layers": 4, "decoder_layers": 4, "num_experts": 2},
        "separate modules",
    ),
    "SwitchTransformersModel": ({}, "separate modules"),
    "VitPoseBackbone": ({"num_experts": 2, "num_hidden_layers": 1}, "has no router"),
    "LlamaModel": ({"num_hidden_layers": 1}, "it has no experts"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_give_the_reason(name):
    kind, (sizes, reason) = model_class(name), REFUSED[name]
    with torch.device("meta"):
        model = kind(kind.config_class(**sizes))
    with pytest.raises(ArgumentError, match=f"a {name}, has no layer .*{reason}"):
        epflow.parallelize(model)
