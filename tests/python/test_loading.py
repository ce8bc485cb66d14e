"""`from_pretrained`, against transformers' own load of the same checkpoint."""

import contextlib
import io
import json
import sys
import threading
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import epflow
import reference_models
from epflow.errors import ArgumentError
from family_models import build
from mesh_cases import mesh_of, weights_of
from reference_models import VOCABULARY

pytestmark = pytest.mark.nccl

CPU = torch.device("cpu")
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def assert_same_weights(model, plain):
    assert type(model) is type(plain)
    torch.testing.assert_close(weights_of(model), weights_of(plain), rtol=0, atol=0)


def tokens_of(rank):
    return torch.randint(VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(rank))


def assert_same_logits(model, plain):
    tokens = tokens_of(dist.get_rank())
    with torch.no_grad():
        logits = model(tokens.to(model.device)).logits.cpu()
        torch.testing.assert_close(logits, plain(tokens).logits, rtol=1e-4, atol=1e-4)


def _matches(peers, folder, device=CPU, keywords=None, own_keywords=None):
    keywords = keywords or {}
    model = epflow.from_pretrained(folder, mesh_of(peers, device), **keywords, **own_keywords or {})
    plain = type(model).from_pretrained(folder, **keywords)
    assert_same_weights(model, plain)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device.type}
    assert not model.training and all(each.requires_grad for each in model.parameters())
    tied = [each.lm_head.weight is each.get_input_embeddings().weight for each in (model, plain)]
    assert tied[0] == tied[1]
    split = [each for each in model.parameters() if each.ndim == 3 and isinstance(each, DTensor)]
    for part in (each.to_local() for each in split):
        assert part.untyped_storage().nbytes() == part.nbytes
    if model.dtype == torch.float32:
        assert_same_logits(model, plain)
    return len(split[0].to_local())


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


BY_EXPERT = ["qwen3_moe", "mixtral", "deepseek_v3", "ernie4_5_vl_moe"]
STACKED = ["gpt_oss", "granitemoe", "llama4", "ergo", "inkling", "qwen3_vl_moe"]


@pytest.mark.parametrize("family", BY_EXPERT + STACKED)
def test_families_in_several_files(on_ranks, device, tmp_path, family):
    build(family).save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    on_ranks(2, _matches, tmp_path, device)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_a_checkpoint_in_the_model_s_own_layout(on_ranks, tmp_path, family):
    build(family).save_pretrained(tmp_path, save_original_format=False)
    on_ranks(2, _matches, tmp_path)


def test_transposed_experts(on_ranks, tmp_path):
    def transpose(tensors):
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}

    build("qwen3_vl_moe").save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, transpose)
    on_ranks(2, _matches, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_pickled_files(on_ranks, tmp_path, family):
    build(family).save_pretrained(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    on_ranks(2, _matches, tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
@pytest.mark.parametrize(
    ("saved", "wanted"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.bfloat16, "auto")],
)
def test_dtypes_and_tied_embeddings(on_ranks, device, tmp_path, family, saved, wanted):
    build(family, tie_word_embeddings=True).to(saved).save_pretrained(tmp_path)
    on_ranks(2, _matches, tmp_path, device, {"dtype": wanted})


@pytest.mark.parametrize(
    ("family", "changes", "counts"),
    [
        ("qwen3_moe", {}, [3, 3, 3, 1]),
        ("qwen3_moe", {"num_experts": 5}, [2, 2, 1, 0]),
        ("gpt_oss", {}, [2, 2, 2, 0]),
    ],
)
def test_experts_that_the_ranks_do_not_divide(on_ranks, tmp_path, family, changes, counts):
    build(family, **changes).save_pretrained(tmp_path)
    assert on_ranks(4, _matches, tmp_path) == counts


def test_rebalance(on_ranks, device, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    on_ranks(2, _matches, tmp_path, device, {}, {"rebalance": True, "invariant": True})


def _takes_the_group_s_options(peers, folder):
    with pytest.raises(ArgumentError, match="invariant and fp8_combine are both set"):
        epflow.from_pretrained(folder, mesh_of(peers, CPU), invariant=True, fp8_combine=True)


def test_options_reach_the_group(on_ranks, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    on_ranks(2, _takes_the_group_s_options, tmp_path)


class OwnConfig(transformers.MixtralConfig):
    model_type = "unknown_to_auto_config"


class OwnModel(transformers.MixtralForCausalLM):
    config_class = OwnConfig


def test_a_class_of_the_caller(on_ranks, tmp_path):
    OwnModel(OwnConfig(**reference_models._COMMON)).save_pretrained(tmp_path)
    on_ranks(2, _matches, tmp_path, CPU, {}, {"model_class": OwnModel})


def _new_head_on_a_square_mesh(peers, folder):
    torch.manual_seed(peers.rank())
    mesh = mesh_of(peers, CPU, grid=True)
    model, info = epflow.from_pretrained(
        folder, mesh, model_class=AutoModelForSequenceClassification, num_labels=3, pad_token_id=0,
        output_loading_info=True,
    )  # fmt: skip
    assert set(info["missing_keys"]) == {"score.weight"}
    # The first rank's head is the one that all must have.
    torch.manual_seed(0)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, pad_token_id=0)
    assert_same_weights(model, plain)
    assert_same_logits(model, plain)


def test_a_new_head_on_a_square_mesh(on_ranks, tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    on_ranks(4, _new_head_on_a_square_mesh, tmp_path)


def _trains_and_saves_in_place(peers, folder):
    names = set(load_file(folder / "model.safetensors"))
    model = epflow.from_pretrained(folder, mesh_of(peers, CPU))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for each, ranks in ((model, [peers.rank()]), (plain, range(peers.size()))):
        tokens = torch.cat([tokens_of(rank) for rank in ranks])
        # The embeddings stay in the file's mapping, while the file is replaced.
        each.get_input_embeddings().requires_grad_(False)
        each(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    model.save_pretrained(folder)
    assert set(load_file(folder / "model.safetensors")) == names
    assert_same_logits(model, plain)
    saved = AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(model, saved)
    assert_same_logits(saved, plain)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_training_and_saving_over_the_checkpoint(on_ranks, tmp_path, family):
    build(family).save_pretrained(tmp_path)
    on_ranks(2, _trains_and_saves_in_place, tmp_path)


def _loads_an_adapter(peers, base, folder, device):
    model = epflow.from_pretrained(folder, mesh_of(peers, device))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(model, plain)
    assert_same_logits(model, plain)
    with pytest.raises(AssertionError):
        assert_same_logits(model, AutoModelForCausalLM.from_pretrained(base))


def test_a_folder_with_an_adapter(on_ranks, device, tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    build("qwen3_moe").save_pretrained(base)
    lora = peft.LoraConfig(
        r=2, target_modules=["q_proj"], init_lora_weights=False,
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )  # fmt: skip
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder)
    on_ranks(2, _loads_an_adapter, base, folder, device)


def _warns_of_an_unknown_conversion(peers, folder):
    from epflow.integrations import checkpoint

    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(checkpoint._CONVERSIONS, "Concatenate")
        with pytest.warns(UserWarning, match="gate_up_proj, so each rank reads all"):
            _matches(peers, folder)


def test_an_unknown_conversion_is_left_to_transformers(on_ranks, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    on_ranks(2, _warns_of_an_unknown_conversion, tmp_path)


def _refuses(peers, folder, message, keywords=None):
    with pytest.raises(ArgumentError, match=message):
        epflow.from_pretrained(folder, mesh_of(peers, CPU), **keywords or {})


def _drop(tensors, part):
    for name in [each for each in tensors if part in each]:
        del tensors[name]


def _change(tensors, expert, function):
    tensors[EXPERT.format(expert)] = function(tensors[EXPERT.format(0)]).clone()


DAMAGES = {
    "one tensor": (lambda t: _drop(t, EXPERT.format(1)), f"lacks {EXPERT.format(1)}"),
    "one expert": (lambda t: _drop(t, "1.mlp.experts.9."), r"lacks .*experts\.9\..*all 10 experts"),
    "one projection": (lambda t: _drop(t, "up_proj"), r"\(10, 24, 32\), but .* \(10, 48, 32\)"),
    "one layer": (lambda t: _drop(t, "1.mlp.experts"), "nothing for model.layers.1.mlp.experts"),
    "one too many": (lambda t: _change(t, 10, torch.clone), f"has {EXPERT.format(10)}, but"),
    "a shape": (lambda t: _change(t, 7, lambda w: w[:1]), r"\(10, 1, 32\)"),
    "8 bits": (
        lambda t: _change(t, 7, lambda w: w.to(torch.float8_e4m3fn)),
        f"{EXPERT.format(7)} of F8_E4M3.*not quantised",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_all_ranks_refuse_a_damaged_checkpoint(on_ranks, tmp_path, damage):
    edit, message = DAMAGES[damage]
    build("qwen3_moe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    on_ranks(2, _refuses, tmp_path, message, {"ignore_mismatched_sizes": True})


def test_stacked_experts_must_be_as_many_as_the_config_says(on_ranks, tmp_path):
    build("gpt_oss").save_pretrained(tmp_path)
    edit_config(tmp_path, num_local_experts=5)
    on_ranks(2, _refuses, tmp_path, r"give \(6, 48, 32\), but .* must be \(5, 48, 32\)")


def test_refusals(on_ranks, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    on_ranks(2, _refuses, tmp_path, "device_map is given", {"device_map": "auto"})
    quantisation = {"quantization_config": {"quant_method": "gptq"}}
    on_ranks(2, _refuses, tmp_path, "quantization_config is given", quantisation)
    edit_config(tmp_path, **quantisation)
    on_ranks(2, _refuses, tmp_path, "quant_method is 'gptq', but epflow reads only FP8")
    config = transformers.LlamaConfig(**reference_models._COMMON)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    on_ranks(2, _refuses, tmp_path, "LlamaForCausalLM, has no layer")
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        epflow.from_pretrained(tmp_path, None)


def _bars(peers, folder):
    """Each bar ends its line when it closes."""
    counts = []
    for load in (
        lambda f: epflow.from_pretrained(f, mesh_of(peers, CPU)),
        AutoModelForCausalLM.from_pretrained,
    ):
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            load(folder)
        counts.append(sum("Loading weights: 100%" in each for each in shown.getvalue().split("\n")))
    return counts


def test_one_progress_bar(on_ranks, tmp_path):
    if not transformers.logging.is_progress_bar_enabled():
        pytest.skip("needs progress bars")
    build("mixtral").save_pretrained(tmp_path)
    assert on_ranks(2, _bars, tmp_path) == [[1, 1], [0, 1]]


def _private_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) << 10


def _peak_over_kept(peers, small, large):
    mesh = mesh_of(peers, CPU)
    epflow.from_pretrained(small, mesh)  # imports what a load needs
    done, samples = threading.Event(), [_private_bytes()]

    def sample():
        while not done.is_set():
            samples.append(_private_bytes())
            time.sleep(0.001)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        model = epflow.from_pretrained(large, mesh, dtype=torch.float32)
    finally:
        done.set()
        sampler.join()
    own = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    return (max(*samples, _private_bytes()) - samples[0]) / sum(each.nbytes for each in own)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of private memory")
def test_peak_memory_is_what_a_rank_keeps(on_ranks, tmp_path):
    """With one layer, any copy made on the way to stacking it would show."""
    build("mixtral").save_pretrained(tmp_path / "small")
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 9000}
    build("mixtral", **sizes).bfloat16().save_pretrained(tmp_path / "large")
    for ratio in on_ranks(2, _peak_over_kept, tmp_path / "small", tmp_path / "large"):
        assert 0.5 < ratio <= 1.2
