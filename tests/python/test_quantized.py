"""FP8 and MXFP4 checkpoints, against the same models dequantised."""

import copy
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import epflow
from epflow.errors import ArgumentError, UnavailableError
from epflow.mesh.experts import sharded_experts
from exchange_cases import whole_calls
from mesh_cases import EAGER_REBALANCE, mesh_of
from quantized_models import FAMILIES, write_checkpoints
from test_loading import edit_config, edit_tensors, tokens_of

pytestmark = pytest.mark.nccl

CPU = torch.device("cpu")
FORMATS = ["qwen3_moe", "gpt_oss"]
UP = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        family: write_checkpoints(tmp_path_factory.mktemp(family), family) for family in FAMILIES
    }


def load(peers, folder, device, **keywords):
    keywords = {"window_bytes": 1 << 22, "timeout": 60, **keywords}
    return epflow.from_pretrained(folder / "quantized", mesh_of(peers, device), **keywords)


def logits_of(model, seed=None):
    tokens = tokens_of(dist.get_rank() if seed is None else seed)
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.float().cpu()


def experts_of(model):
    return {name: each for name, each in model.named_modules() if name.endswith(".experts")}


def as_bytes(tensor):
    own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return own.detach().cpu().contiguous().view(torch.uint8)


def error_of(found, wanted):
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).flatten()


def assert_matches_plain(model, folder, was_cast=False):
    """Each layer gets the plain model's routing, which rounding would otherwise change."""
    plain = AutoModelForCausalLM.from_pretrained(folder / "plain", experts_implementation="eager")
    is_fp8, calls = model.config.model_type != "gpt_oss", {}
    is_exact = not (is_fp8 or was_cast) and (model.dtype, model.device) == (torch.float32, CPU)
    bound = 0.09 if is_fp8 else 1e-5 if is_exact else 0.03
    for name, module in experts_of(plain).items():
        module.register_forward_hook(
            lambda _, given, out, at=name: calls.update({at: (given, out)})
        )
    wanted = logits_of(plain)
    for name, module in experts_of(model).items():
        (x, ids, weights), output = calls[name]
        with torch.no_grad():
            found = module(
                x.to(model.device, model.dtype), ids.to(model.device), weights.to(model.device)
            )
        assert error_of(found.float().cpu(), output).max() < bound
    assert error_of(logits_of(model), wanted).median() < (1e-4 if is_exact else 0.15)


def assert_holds_the_checkpoint(model, folder, peers):
    stored = load_file(folder / "quantized/model.safetensors")
    for prefix, module in experts_of(model).items():
        for name, parameter in module.named_parameters():
            if name.endswith("_bias"):
                continue
            whole = stored.get(f"{prefix}.{name}")
            if whole is None:
                matrix, _, scale = name.partition("_proj")
                rows = [
                    [
                        stored[f"{prefix}.{e}.{part}_proj.weight{scale}"]
                        for part in matrix.split("_")
                    ]
                    for e in range(len(parameter))
                ]
                whole = torch.stack([torch.cat(each) for each in rows])
                whole = whole.float() if scale else whole
            own = whole.chunk(peers.size())[peers.rank()]
            assert parameter.dtype == own.dtype and not parameter.requires_grad
            assert torch.equal(as_bytes(parameter), as_bytes(own))
            assert parameter.to_local().untyped_storage().nbytes() == own.nbytes


def _matches(peers, folder, device, dtype):
    model, info = load(peers, folder, device, dtype=dtype, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_holds_the_checkpoint(model, folder, peers)
    assert_matches_plain(model, folder)
    plain = AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=dtype).state_dict()
    for name, tensor in model.state_dict().items():
        assert ".experts." in name or torch.equal(tensor.cpu(), plain[name]), name
    prompt = tokens_of(peers.rank()).to(device)
    assert model.generate(prompt, max_new_tokens=2 + peers.rank()).shape == (2, 9 + peers.rank())
    model.to(torch.bfloat16)
    with epflow.uneven_ranks(model), whole_calls() as calls:
        assert_matches_plain(model, folder, was_cast=True)
    # Qwen's 5 experts leave a slot of 2 ranks unused. A call without tokens only serves a peer.
    passes = 0 if (model.config.model_type, peers.size()) == ("qwen3_moe", 2) else 2
    own = [call for call in calls.call_args_list if len(call.args[1])]
    assert len(own) == passes * len(experts_of(model))


@pytest.mark.parametrize(("ranks", "dtype"), [(1, torch.float32), (2, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_matches_its_dequantised_model(
    on_ranks, device, folders, family, ranks, dtype
):
    on_ranks(ranks, _matches, folders[family], device, dtype)


def _invariant_logits(peers, folder, device, rebalance):
    model = load(peers, folder, device, dtype=torch.bfloat16, invariant=True, rebalance=rebalance)
    passes, copies = [], False
    for _ in range(3):
        passes.append(logits_of(model, seed=0))
        replicas = sharded_experts(model)[0].replicas
        copies |= replicas is not None and any(each.has_copies for each in replicas._placements)
    assert copies == bool(rebalance)
    assert all(torch.equal(each, passes[0]) for each in passes)
    return passes[0].numpy()


@pytest.mark.parametrize("family", FORMATS)
def test_neither_ranks_nor_rebalancing_change_a_bit(on_ranks, device, folders, family):
    (alone,) = on_ranks(1, _invariant_logits, folders[family], device, False)
    count = 5 if family == "qwen3_moe" else 6
    rebalance = {**EAGER_REBALANCE, "plan": [[*range(count)] * 2] * 2, "installs_only": True}
    for each in on_ranks(2, _invariant_logits, folders[family], device, rebalance):
        assert (each == alone).all()


def _saves(peers, folder, device, target):
    model = load(peers, folder, device)
    model.save_pretrained(target / "quantized")
    before, after = (load_file(each / "quantized/model.safetensors") for each in (folder, target))
    for key in (key for key in {*before, *after} if ".experts." in key):
        assert torch.equal(after[key].float(), before[key].float())
        assert "_scale_inv" in key or after[key].dtype == before[key].dtype
    assert torch.equal(logits_of(load(peers, target, device)), logits_of(model))

    config = AutoConfig.from_pretrained(target / "quantized")
    config.quantization_config["dequantize"] = True
    saved, info = AutoModelForCausalLM.from_pretrained(
        target / "quantized", config=config, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    plain = AutoModelForCausalLM.from_pretrained(folder / "plain").state_dict()
    for name, tensor in saved.state_dict().items():
        torch.testing.assert_close(tensor.cpu().float(), plain[name], rtol=2**-8, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_loads_here_and_in_transformers(on_ranks, device, folders, tmp_path, family):
    on_ranks(2, _saves, folders[family], device, tmp_path)


def load_in_transformers(folder):
    """As on a recent GPU. Elsewhere transformers would dequantise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert {type(each).__name__ for each in experts_of(model).values()} == {"FP8Experts"}
    return model


def _parallelizes(peers, folder, device, target):
    # Saved by epflow, its other linear layers are plain, and so need no hub kernel.
    own = load(peers, folder, device, invariant=True)
    own.save_pretrained(target / "first")
    wanted, options = logits_of(own), {"invariant": True, "window_bytes": 1 << 22, "timeout": 60}

    model = load_in_transformers(target / "first")
    epflow.parallelize(model, mesh_of(peers, device), **options)
    assert_holds_the_checkpoint(model, folder, peers)
    assert torch.equal(logits_of(model), wanted)
    model.save_pretrained(target / "quantized")
    assert torch.equal(logits_of(load(peers, target, device, invariant=True)), wanted)

    model = load_in_transformers(target / "first")
    whole = {name: each.clone() for name, each in model.state_dict().items()}
    rebalance = {"spare_slots": 3, "background": False}
    epflow.parallelize(model, peers, device=device, rebalance=rebalance, **options)
    rebalancer = epflow.rebalancer_of(model)
    assert torch.equal(logits_of(model), wanted)
    before = rebalancer.plan().clone()
    rebalancer.install(torch.tensor([[4, 3, 2, 1, 0, 1, 2, 3]] * 2, dtype=torch.int32))
    epflow.commit_rebalancing(model)
    assert not torch.equal(rebalancer.plan(), before)
    assert torch.equal(logits_of(model), wanted)
    for name, tensor in epflow.full_state_dict(model).items():
        assert torch.equal(as_bytes(tensor), as_bytes(whole[name]))
    rebalancer.close()


def test_a_model_that_transformers_has_loaded_in_fp8(on_ranks, device, folders, tmp_path):
    on_ranks(2, _parallelizes, folders["qwen3_moe"], device, tmp_path)


def _stays_intact(peers, folder, device):
    model = load(peers, folder, device)
    for cast in (torch.nn.Module.half, lambda m: m.to(torch.bfloat16), torch.nn.Module.float):
        cast(model)
        assert_holds_the_checkpoint(model, folder, peers)
        assert_matches_plain(model, folder, was_cast=True)
    wanted = logits_of(model)
    twin = copy.deepcopy(model).bfloat16()
    assert_holds_the_checkpoint(twin, folder, peers)
    with torch.autocast(device.type, torch.bfloat16):
        assert error_of(logits_of(model), wanted).median() < 0.15

    state = epflow.full_state_dict(model)
    model.load_state_dict(state)
    with pytest.raises(ArgumentError, match=r"state dict has .*gate_up_proj.* of torch\.float32"):
        model.load_state_dict({name: each.float() for name, each in state.items()})
    assert torch.equal(logits_of(model), wanted)

    experts = model.model.layers[0].mlp.experts
    name = next(name for name, each in experts.named_parameters() if each.itemsize == 1)
    with pytest.raises(ArgumentError, match="adapter or parametrization on quantised"):
        peft.get_peft_model(twin, peft.LoraConfig(target_modules=[], target_parameters=[name]))
    experts._apply_gate = torch.relu
    with pytest.raises(ArgumentError, match=r"activation of .* is hooked, changed"):
        logits_of(model)


@pytest.mark.parametrize("family", FORMATS)
def test_casts_loads_and_adapters_leave_the_codes_alone(on_ranks, device, folders, family):
    on_ranks(1, _stays_intact, folders[family], device)


def _refuses_gradients(peers, folder, device):
    model, tokens = load(peers, folder, device), tokens_of(peers.rank()).to(device)
    output = model(tokens, labels=tokens)
    torch.testing.assert_close(output.logits.cpu(), logits_of(model), rtol=1e-2, atol=1e-2)
    with pytest.raises(UnavailableError, match="backward pass has reached quantised experts"):
        output.loss.backward()


@pytest.mark.parametrize("family", FORMATS)
def test_only_the_backward_pass_is_refused(on_ranks, device, folders, family):
    on_ranks(2, _refuses_gradients, folders[family], device)


def _compiles(peers, folder, device):
    model = load(peers, folder, device, dtype=torch.bfloat16)
    experts = model.model.layers[1].mlp.experts
    x = torch.randn(5, model.config.hidden_size, dtype=model.dtype, device=device)
    ids = torch.rand(5, 5, device=device).topk(3).indices
    arguments = x, ids, torch.rand(5, 3, device=device)
    torch.compiler.reset()
    with torch.no_grad():
        found = torch.compile(experts, fullgraph=True, backend="aot_eager")(*arguments)
        assert torch.equal(found, experts(*arguments))


@pytest.mark.parametrize("family", FORMATS)
def test_a_layer_compiles_whole(on_ranks, device, folders, family):
    on_ranks(1, _compiles, folders[family], device)


def _loads_a_plain_layer(peers, folder):
    model = load(peers, folder, CPU)
    dtypes = [each.down_proj.dtype for each in experts_of(model).values()]
    assert dtypes == [torch.float32, torch.float8_e4m3fn]
    assert (
        "model.layers.0.mlp.experts" in model.config.quantization_config["modules_to_not_convert"]
    )
    assert_matches_plain(model, folder)


def test_a_layer_that_the_checkpoint_leaves_plain(on_ranks, folders, tmp_path):
    def widen(tensors):
        plain = load_file(tmp_path / "plain/model.safetensors")
        for key in (key for key in plain if "0.mlp.experts." in key):
            tensors[key] = plain[key]
            del tensors[f"{key}_scale_inv"]

    shutil.copytree(folders["qwen3_moe"], tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path / "quantized", widen)
    on_ranks(2, _loads_a_plain_layer, tmp_path)


def _refuses(peers, folder, message):
    with pytest.raises(ArgumentError, match=message):
        load(peers, folder, CPU)


def _widen_one(tensors):
    tensors[UP] = tensors[UP].float()
    del tensors[f"{UP}_scale_inv"]


SCALES = "model.layers.1.mlp.experts.down_proj_scales"
DAMAGES = {
    "no scales": ("qwen3_moe", lambda t: t.pop(f"{UP}_scale_inv"), f"lacks {UP}_scale_inv"),
    "row scales": (
        "qwen3_moe",
        lambda t: t.update({f"{UP}_scale_inv": torch.ones(128, 1)}),
        r"\(128, 1\); for blocks of 128 x 128",
    ),
    "one plain matrix": ("qwen3_moe", _widen_one, "only a part of model.layers.1.mlp.experts"),
    "no exponents": ("gpt_oss", lambda t: t.pop(SCALES), f"nothing for {SCALES}"),
    "wide exponents": ("gpt_oss", lambda t: t.update({SCALES: t[SCALES].float()}), "one of U8"),
    "other blocks": (
        "qwen3_moe",
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}},
        r"weight_block_size is \[1, 32\]",
    ),
    "exact GELU": ("qwen3_moe", {"hidden_act": "gelu"}, "none that epflow computes"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_all_ranks_refuse_what_they_cannot_run(on_ranks, folders, tmp_path, damage):
    family, edit, message = DAMAGES[damage]
    shutil.copytree(folders[family] / "quantized", tmp_path / "quantized")
    if callable(edit):
        edit_tensors(tmp_path / "quantized", edit)
    else:
        edit_config(tmp_path / "quantized", **edit)
    on_ranks(2, _refuses, tmp_path, message)


def test_a_width_must_be_whole_blocks(on_ranks, tmp_path):
    write_checkpoints(tmp_path, "qwen3_moe", moe_intermediate_size=192)
    on_ranks(2, _refuses, tmp_path, "256 x 192; in FP8 both sizes must be multiples of 128")
