"""Tools that take plain experts for replicated tensors: each is right, or names the mesh form."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import epflow
from mesh_cases import (
    ATTENTION,
    CLOSE,
    EXPERTS,
    assert_same_logits,
    batch_of,
    loss_of,
    mesh_of,
    sgd,
    with_lora,
)
from reference_models import build
from test_huggingface import parallel

ADVICE = r"parallelize\(model, mesh\)"


@contextlib.contextmanager
def without_warning(pattern=".*same weights"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", pattern)
        yield


def ddp_around(peers, device, wrapper):
    model, plain = parallel("mixtral", peers, device), build("mixtral").to(device)
    if wrapper == "peft":
        model, plain = (with_lora(each, **ATTENTION) for each in (model, plain))
        expectation = without_warning(".*mesh")  # frozen experts need nothing more
    else:
        model = torch.compile(model, backend="eager")
        expectation = pytest.warns(RuntimeWarning, match=ADVICE)
    with expectation:
        DistributedDataParallel(model, process_group=peers)
    assert_same_logits(getattr(model, "_orig_mod", model), plain)


@pytest.mark.parametrize("wrapper", ["peft", "compile"])
def test_ddp_around_a_wrapper_leaves_the_experts(on_ranks, device, wrapper):
    on_ranks(2, ddp_around, device, wrapper)


def make_layer(peers, device):
    torch.manual_seed(0)
    group = epflow.Group(peers, experts=4, topk=2, hidden=16, device=device, window_bytes=1 << 18)
    return epflow.MoE(group, 8)


def ddp_around_layer(peers, device):
    layer = make_layer(peers, device)
    before = layer.experts.down_proj.clone()
    with pytest.warns(RuntimeWarning, match=ADVICE):
        DistributedDataParallel(torch.nn.Sequential(layer), process_group=peers)
    assert torch.equal(layer.experts.down_proj, before)


def test_ddp_leaves_a_layers_experts(on_ranks, device):
    on_ranks(2, ddp_around_layer, device)


def load_checkpoint(model, peers, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder, process_group=peers)
    dcp.load(model.state_dict(), checkpoint_id=folder, process_group=peers)


def load_first_ranks(model, peers, folder):
    if peers.rank() == 0:
        torch.save(model.state_dict(), folder / "state.pt")
    dist.barrier(peers)
    model.load_state_dict(torch.load(folder / "state.pt"))


def broadcast_all(model, peers, folder):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, group=peers, group_src=0)


def overwritten(peers, device, overwrite, is_layer, folder):
    model = make_layer(peers, device) if is_layer else parallel("mixtral", peers, device)
    inputs = torch.ones(3, 16, device=device) if is_layer else batch_of(0, 0, device)
    if overwrite is not broadcast_all:
        with without_warning():
            model(inputs)
    with pytest.warns(RuntimeWarning, match=f"same weights for different experts.*{ADVICE}"):
        overwrite(model, peers, folder)
        model(inputs)


@pytest.mark.parametrize("is_layer", [False, True], ids=["model", "layer"])
@pytest.mark.parametrize("overwrite", [load_checkpoint, load_first_ranks, broadcast_all])
def test_experts_that_another_ranks_overwrite_are_noticed(
    on_ranks, device, overwrite, is_layer, tmp_path
):
    on_ranks(2, overwritten, device, overwrite, is_layer, tmp_path)


def right_loads(peers):
    upcycled, batch = build("mixtral"), batch_of(0, 0, "cpu")
    for name, tensor in upcycled.state_dict().items():
        if ".experts." in name:
            tensor.copy_(tensor[:1].clone())
    state = {name: value.clone() for name, value in upcycled.state_dict().items()}
    model = parallel("mixtral", peers, "cpu")
    with without_warning():
        model.load_state_dict(model.state_dict())
        model(batch)
        epflow.load_full_state_dict(model, state)
        assert_same_logits(model, upcycled)
        assert_same_logits(epflow.parallelize(upcycled, peers), model)


def test_right_loads_and_upcycled_experts_pass_in_silence(on_ranks):
    on_ranks(2, right_loads)


def saving(peers, folder):
    plain = with_lora(build("mixtral"), **ATTENTION).merge_and_unload()
    model = epflow.parallelize(with_lora(build("mixtral"), **ATTENTION), peers)
    if peers.rank() == 0:
        model.save_pretrained(folder / "peft")
        assert (folder / "peft/adapter_model.safetensors").is_file()
    merged = model.merge_and_unload()
    for state in (None, merged.state_dict()):
        with pytest.raises(ValueError, match=ADVICE):
            merged.save_pretrained(folder, state_dict=state)
    merged.save_pretrained(folder, state_dict=epflow.full_state_dict(merged))
    dist.barrier(peers)
    torch.testing.assert_close(type(plain).from_pretrained(folder).state_dict(), plain.state_dict())

    model = parallel("mixtral", peers, "cpu")
    model.add_adapter(LoraConfig(r=2, **ATTENTION))
    if peers.rank() == 0:
        model.save_pretrained(folder / "added")
        assert (folder / "added/adapter_model.safetensors").is_file()


def test_adapters_are_saved_and_half_a_model_is_not(on_ranks, tmp_path):
    on_ranks(2, saving, tmp_path)


def fsdp(peers, device):
    model, batch = parallel("mixtral", peers, device), batch_of(0, 0, device)
    model(batch)
    fully_shard(model, mesh=mesh_of(peers, device))
    for call in (epflow.full_state_dict, lambda model: epflow.clip_grad_norm_(model, 1)):
        with pytest.raises(ValueError, match=ADVICE):
            call(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=ADVICE):
            model(batch)


@pytest.mark.nccl
def test_fully_shard_is_refused(on_ranks, device):
    on_ranks(2, fsdp, device)


def lora_on_experts(peers):
    with pytest.raises(ValueError, match=ADVICE):
        with_lora(parallel("mixtral", peers, "cpu"), **EXPERTS)
    with pytest.raises(ValueError, match=ADVICE):
        epflow.parallelize(with_lora(build("mixtral"), **EXPERTS), peers)


def test_lora_on_the_experts_is_refused(on_ranks):
    on_ranks(2, lora_on_experts)


def wrapped_twice(peers, device):
    model, plain = parallel("mixtral", peers, device).train(), build("mixtral").to(device).train()
    with without_warning(".*mesh"):
        epflow.distributed_data_parallel(model)
        loss_of(epflow.distributed_data_parallel(model), [peers.rank()], 0).backward()
        epflow.average_gradients(model)
    loss_of(plain, range(4), 0).backward()
    first = epflow.group_of(model).first_expert
    for name, parameter in epflow.expert_parameters(model).items():
        expected = plain.get_parameter(name).grad[first : first + len(parameter)]
        torch.testing.assert_close(parameter.grad, expected, **CLOSE)


def test_gradients_are_divided_once(on_ranks, device):
    on_ranks(4, wrapped_twice, device)


def part_of_the_world(peers):
    model = parallel("mixtral", peers, "cpu")
    for call in (epflow.average_gradients, epflow.distributed_data_parallel):
        with pytest.warns(RuntimeWarning, match=f"2 ranks, of 4.*{ADVICE}"):
            call(model)


def test_ranks_outside_the_experts_group_get_a_warning(on_ranks):
    on_ranks(2, part_of_the_world)


def overflow(peers, device, uses_ddp):
    model = parallel("mixtral", peers, device).train()
    wrapper = epflow.distributed_data_parallel(model) if uses_ddp else model
    optimizer, scaler = sgd(model), torch.amp.GradScaler(device.type, init_scale=8.0)
    before, factor = model.lm_head.weight.clone(), [torch.inf if peers.rank() == 1 else 1]
    model.model.layers[1].mlp.experts.down_proj.register_hook(lambda grad: grad * factor[0])
    for overflows in (True, False):
        scaler.scale(loss_of(wrapper, [peers.rank()], 0)).backward()
        if not uses_ddp:
            epflow.average_gradients(model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 4
        assert torch.equal(model.lm_head.weight, before) == overflows
        factor[0] = 1


@pytest.mark.parametrize("uses_ddp", [False, True])
def test_all_ranks_skip_a_step_in_which_one_expert_overflows(on_ranks, device, uses_ddp):
    on_ranks(4, overflow, device, uses_ddp)


def replicas_under_adafactor(peers, device):
    model = parallel("mixtral", peers, device, rebalance={"spare_slots": 4}).train()
    optimizer = torch.optim.Adafactor(model.parameters())
    for step in range(2):
        loss_of(model, [peers.rank()], step).backward()
        epflow.average_gradients(model)
        optimizer.step()
    state, own = epflow.full_state_dict(model), model.state_dict()
    for name in epflow.expert_parameters(model):
        held = own[name.rpartition(".")[0] + ".slot_experts"]
        assert torch.equal(own[name].cpu()[held >= 0], state[name][held[held >= 0]])


def test_replicas_stay_equal_under_any_optimizer(on_ranks, device):
    on_ranks(4, replicas_under_adafactor, device)
