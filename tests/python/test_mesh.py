"""Models on a mesh under torch's own tools, with no epflow call in the loop."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import epflow
from mesh_cases import (
    CLOSE,
    EAGER_REBALANCE,
    adam,
    assert_rebalanced,
    assert_same_logits,
    assert_same_weights,
    batch_of,
    loss_of,
    mesh_of,
    on_mesh,
    pair,
    rebalancing,
    sgd,
    train,
    train_both,
    weights_of,
    whole,
)
from reference_models import build

pytestmark = pytest.mark.nccl


def plain_loop(peers, device, family, grid, rebalance):
    mesh = mesh_of(peers, device, grid)
    model, plain = pair(family, mesh, rebalance=rebalance)
    for name, parameter in epflow.expert_parameters(model).items():
        assert (
            parameter.placements == (Shard(0),)
            and parameter.shape == plain.get_parameter(name).shape
        )
        local = parameter.to_local()
        assert local.untyped_storage().nbytes() == local.nbytes < plain.get_parameter(name).nbytes
    train_both(model, plain, mesh)
    assert_rebalanced(model, rebalance)
    prompt = batch_of(dist.get_rank(), 0, device)
    settings = {"max_new_tokens": 2 + 2 * dist.get_rank()}
    tokens, expected = (each.eval().generate(prompt, **settings) for each in (model, plain))
    assert torch.equal(tokens, expected)


@rebalancing
@pytest.mark.parametrize(
    ("family", "ranks", "grid"),
    # 10 experts on 4 ranks leave the last with one, and 6 leave it with none.
    [
        ("deepseek_v3", 2, False),
        ("qwen3_moe", 4, False),
        ("gpt_oss", 4, False),
        ("mixtral", 4, True),
    ],
)
def test_a_plain_loop_equals_one_process(on_ranks, device, family, ranks, grid, rebalance):
    on_ranks(ranks, plain_loop, device, family, grid, rebalance)


def other_optimizers(peers, device):
    mesh = mesh_of(peers, device)
    for options in ({"foreach": True}, {"fused": True}):
        train_both(*pair("mixtral", mesh), mesh, functools.partial(adam, **options), steps=2)
    model, _ = pair("mixtral", mesh)
    with pytest.raises(ValueError, match="Adafactor would take each rank's shard"):
        train(model, torch.optim.Adafactor(model.parameters()), [peers.rank()], [0])


def test_optimizers_are_right_or_refused(on_ranks, device):
    on_ranks(2, other_optimizers, device)


def accumulation(peers, device, reentrant, rebalance):
    mesh = mesh_of(peers, device)
    model, plain = pair("qwen3_moe", mesh, rebalance=rebalance)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ranks = range(peers.size())
    with model.no_sync():
        loss_of(model, [peers.rank()], 0).backward()
    # The plan may not change between a pass and its recomputation.
    for loss in [loss_of(model, [peers.rank()], step) for step in (1, 2, 3)]:
        loss.backward()
    loss_of(model, [peers.rank()], 4).backward()
    sum(loss_of(plain, ranks, step) for step in range(5)).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(whole(parameter.grad), plain.get_parameter(name).grad, **CLOSE)
    assert_rebalanced(model, rebalance)


@rebalancing
@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulation_with_activation_checkpointing(on_ranks, device, reentrant, rebalance):
    on_ranks(3, accumulation, device, reentrant, rebalance)


class WithHeads(nn.Module):
    def __init__(self, model, seed):
        super().__init__()
        self.model = model
        torch.manual_seed(seed)
        device = next(model.parameters()).device
        self.heads = nn.ModuleList(nn.Linear(96, 1).to(device) for _ in range(3))

    def forward(self, rank):
        device = self.heads[0].weight.device
        return self.heads[rank](self.model(batch_of(rank, 0, device)).logits).square().mean()


def wrapped(peers, device):
    mesh, rank = mesh_of(peers, device), peers.rank()
    model, plain = pair("mixtral", mesh)
    model, plain = WithHeads(model, seed=rank), WithHeads(plain, seed=0)
    model(rank).backward()
    ((plain(0) + plain(1)) / 2).backward()
    assert model.heads[2].weight.grad is None
    for each in (model, plain):
        sgd(each, weight_decay=0.1).step()
    assert_same_weights(model, plain)

    stray = nn.Parameter(torch.ones(3, device=device))
    (model(rank) * stray.sum()).backward()
    with pytest.warns(RuntimeWarning, match=r"shape \[3\] whose gradient epflow does not average"):
        torch.optim.SGD([*model.parameters(), stray]).step()


def test_a_wrappers_parameters_start_and_stay_equal(on_ranks, device):
    on_ranks(2, wrapped, device)


def unequal_starts(peers, device):
    mesh, model = mesh_of(peers, device, grid=True), build("deepseek_v3")
    expected = build("deepseek_v3").to(device)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # The second rank along "ep" is the first to hold the later experts.
            tensor += dist.get_rank() // 2 if ".experts." in name else dist.get_rank()
    assert_same_weights(on_mesh(model, mesh), expected, rtol=0, atol=0)


def test_copies_start_as_the_first_ranks(on_ranks, device):
    on_ranks(4, unequal_starts, device)


def overflow(peers, device):
    model, _ = pair("mixtral", mesh_of(peers, device))
    optimizer, scaler = sgd(model), torch.amp.GradScaler(device.type, init_scale=8.0)
    before = weights_of(model)
    before = {name: value.clone() for name, value in before.items()}
    for overflows in (True, False):
        scaler.scale(loss_of(model, [peers.rank()], 0)).backward()
        if overflows and peers.rank() == 1:
            model.model.layers[0].mlp.experts.down_proj.grad.to_local()[0, 0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 4
        assert torch.equal(model.lm_head.weight.cpu(), before["lm_head.weight"]) == overflows


def test_all_ranks_skip_a_step_in_which_one_expert_overflows(on_ranks, device):
    on_ranks(2, overflow, device)


def shard_over_dp(model, mesh, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"], **options)


def shard_dense_over_all(model, mesh):
    """As torchtitan does."""
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh["dp"])
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_and_stay_gathered(model, mesh):
    shard_over_dp(model, mesh, reshard_after_forward=False)


def fsdp(peers, device, shard, rebalance, folder):
    mesh = mesh_of(peers, device, grid=True)
    model, plain = pair("mixtral", mesh, rebalance=rebalance)
    shard(model, mesh)
    assert model.model.layers[0].mlp.experts.down_proj.to_local().shape[0] == 2
    train_both(model, plain, mesh, functools.partial(adam, foreach=True))
    assert_rebalanced(model, rebalance)
    state = epflow.full_state_dict(model)
    torch.testing.assert_close(state, plain.state_dict(), check_device=False, **CLOSE)
    model.save_pretrained(folder)
    assert_same_weights(type(plain).from_pretrained(folder), plain)
    epflow.load_full_state_dict(model, build("mixtral").state_dict())
    assert_same_logits(model, build("mixtral").to(device))


@rebalancing
@pytest.mark.parametrize("shard", [shard_over_dp, shard_dense_over_all, shard_and_stay_gathered])
def test_fsdp2_on_two_by_two(on_ranks, device, shard, rebalance, tmp_path):
    on_ranks(4, fsdp, device, shard, rebalance, tmp_path)


def fsdp_in_bfloat16(peers, device):
    mesh = mesh_of(peers, device, grid=True)
    model, plain = pair("mixtral", mesh)
    shard_over_dp(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    loss_of(model, [dist.get_rank()], 0).backward()
    for parameter in plain.parameters():  # as FSDP does, which leaves the buffers alone
        parameter.data = parameter.data.bfloat16()
    loss_of(plain, range(4), 0).backward()
    for name, parameter in model.named_parameters():
        found, expected = whole(parameter.grad), plain.get_parameter(name).grad.float()
        assert (found - expected).norm() < 0.1 * expected.norm(), name


def test_fsdp2_with_mixed_precision(on_ranks, device):
    on_ranks(4, fsdp_in_bfloat16, device)


def save_checkpoint(peers, device, rebalance, folder, uses_fsdp):
    mesh = mesh_of(peers, device, grid=uses_fsdp)
    model, _ = pair("mixtral" if uses_fsdp else "qwen3_moe", mesh, rebalance=rebalance)
    if uses_fsdp:
        shard_over_dp(model, mesh)
    optimizer = adam(model)
    train(model, optimizer, [dist.get_rank()], range(3))
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(states, checkpoint_id=folder, process_group=peers)


def resume_checkpoint(peers, device, rebalance, folder, uses_fsdp):
    family = "mixtral" if uses_fsdp else "qwen3_moe"
    model, plain = pair(family, mesh_of(peers, device), rebalance=rebalance)
    optimizer, plain_optimizer = adam(model), adam(plain)
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(states, checkpoint_id=folder, process_group=peers)
    set_state_dict(
        model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
    )
    train(model, optimizer, [peers.rank()], range(3, 6))
    train(plain, plain_optimizer, range(4), range(3))
    train(plain, plain_optimizer, range(2), range(3, 6))
    assert_same_weights(model, plain)


@rebalancing
@pytest.mark.parametrize("uses_fsdp", [False, True], ids=["", "fsdp"])
def test_a_checkpoint_of_four_ranks_resumes_on_two(
    on_ranks, device, rebalance, uses_fsdp, tmp_path
):
    on_ranks(4, save_checkpoint, device, rebalance, tmp_path, uses_fsdp)
    on_ranks(2, resume_checkpoint, device, rebalance, tmp_path, uses_fsdp)


def one_ranks_files(peers, folder):
    model, _ = pair("mixtral", mesh_of(peers, "cpu"), timeout=3)
    optimizer = adam(model)
    train(model, optimizer, [peers.rank()], [0])
    if peers.rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict()), folder / "state.pt")
    dist.barrier(peers)
    states = torch.load(folder / "state.pt", weights_only=False)
    for each, state in zip((model, optimizer), states, strict=True):
        if peers.rank() == 0:
            each.load_state_dict(state)
        else:
            with pytest.raises(ValueError, match=r"shard of the rank at [(\[]0"):
                each.load_state_dict(state)
    if peers.rank() == 0:
        with pytest.raises(TimeoutError, match="all ranks must call it"):
            model.save_pretrained(folder)
    dist.barrier(peers)


def test_what_one_rank_saves_alone_is_refused(on_ranks, tmp_path):
    on_ranks(2, one_ranks_files, tmp_path)


def failed_writer(peers, folder):
    model, _ = pair("mixtral", mesh_of(peers, "cpu"))
    (folder / "config.json").mkdir(exist_ok=True)
    with pytest.raises(IsADirectoryError if peers.rank() == 0 else epflow.errors.PeerError):
        model.save_pretrained(folder)


def test_all_ranks_learn_that_saving_failed(on_ranks, tmp_path):
    on_ranks(2, failed_writer, tmp_path)


def other_wrappers(peers, device):
    mesh = mesh_of(peers, device)
    model, plain = pair("mixtral", mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(DistributedDataParallel|does not average)")
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=peers)
        train(wrapper, sgd(wrapper), [peers.rank()], range(2))
    train(plain, sgd(plain), range(2), range(2))
    assert_same_weights(model, plain)

    model, plain = pair("mixtral", mesh)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    loss_of(compiled, [peers.rank()], 0).backward()
    loss_of(plain, range(2), 0).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(whole(parameter.grad), plain.get_parameter(name).grad, **CLOSE)


def test_ddp_and_compile_around_a_model(on_ranks, device):
    on_ranks(2, other_wrappers, device)


def copies_and_casts(peers, device):
    mesh = mesh_of(peers, device)
    model, plain = pair("mixtral", mesh)
    twin = copy.deepcopy(model)
    train_both(twin, copy.deepcopy(plain), mesh, steps=2)
    assert_same_weights(model, plain, rtol=0, atol=0)
    assert_same_weights(model.bfloat16(), plain.bfloat16(), rtol=0, atol=0)
    assert loss_of(model, [peers.rank()], 0).isfinite()


def test_a_model_can_be_copied_and_cast(on_ranks, device):
    on_ranks(2, copies_and_casts, device)


def detached_head(peers, device):
    model, plain = pair("mixtral", mesh_of(peers, device))
    for each, ranks in ((model, [peers.rank()]), (plain, range(2))):
        with torch.no_grad():
            features = [each.model(batch_of(rank, 0, device))[0] for rank in ranks]
        (sum(each.lm_head(x).square().mean() for x in features) / len(ranks)).backward()
    torch.testing.assert_close(model.lm_head.weight.grad, plain.lm_head.weight.grad, **CLOSE)


def test_a_backward_pass_that_crosses_no_expert_is_averaged(on_ranks, device):
    on_ranks(2, detached_head, device)


def changed_data(peers, device):
    mesh = mesh_of(peers, device)
    model, plain = pair("mixtral", mesh)
    for seed, each in ((peers.rank(), model), (0, plain)):
        for parameter in each.bfloat16().parameters():
            parameter.data = parameter.data.float() / 2
        torch.manual_seed(seed)
        each.resize_token_embeddings(100, mean_resizing=False)
    train_both(model, plain, mesh, steps=2)


def test_assignments_to_data_take_effect(on_ranks, device):
    on_ranks(2, changed_data, device)


def parts_of_a_grid(peers, folder):
    grid = mesh_of(peers, "cpu", grid=True)
    model, _ = pair("mixtral", grid["ep"])
    with pytest.warns(RuntimeWarning, match="2 ranks, of 4"):
        loss_of(model, [0], 0).backward()
    with pytest.raises(ValueError, match="DistributedDataParallel has 4 ranks"):
        nn.parallel.DistributedDataParallel(model)
    if peers.rank() >= 2:
        with pytest.raises(ValueError, match="rank 0, which this model's mesh lacks"):
            model.save_pretrained(folder)

    turned = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "dp"))
    model, _ = pair("mixtral", turned)
    shard_over_dp(model, turned)
    with pytest.raises(ValueError, match="put 'ep' last"):
        loss_of(model, [0], 0)


def test_a_mesh_that_is_cut_or_turned_is_named(on_ranks, tmp_path):
    on_ranks(4, parts_of_a_grid, tmp_path)


def refusals(peers):
    unnamed = DeviceMesh.from_group(peers, "cpu", mesh_dim_names=("dp",))
    with pytest.raises(ValueError, match="one must be named 'ep'"):
        epflow.parallelize(build("mixtral"), unnamed)
    mesh = mesh_of(peers, "cpu")
    with pytest.raises(ValueError, match="rebalance sets source"):
        epflow.parallelize(build("mixtral"), mesh, rebalance={"source": "host"})
    model, _ = pair("mixtral", mesh, rebalance=EAGER_REBALANCE)
    with pytest.raises(ValueError, match="already"):
        epflow.parallelize(model, mesh)
    with pytest.raises(ValueError, match="needs no DistributedDataParallel"):
        epflow.distributed_data_parallel(model)
    with pytest.raises(ValueError, match="rebalances by itself"):
        epflow.rebalancer_of(model)
    epflow.commit_rebalancing(model)
    with pytest.raises(ValueError, match="cannot be copied alone"):
        copy.deepcopy(pair("mixtral", mesh)[0].model.layers[0])

    early = build("mixtral")
    optimizer = sgd(early)
    with pytest.raises(ValueError, match="as they were before parallelize"):
        train(on_mesh(early, mesh), optimizer, [0], [0])
    optimizer = sgd(early)
    early.lm_head.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(ValueError, match="within the backward pass"):
        loss_of(early, [0], 0).backward()
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)


def test_refusals(on_ranks):
    on_ranks(2, refusals)


def as_one_graph(peers):
    model, plain = pair("gpt_oss", mesh_of(peers, "cpu"))
    torch.compiler.reset()
    assert_same_logits(torch.compile(model.eval(), fullgraph=True, backend="aot_eager"), plain)


def test_inference_compiles_as_one_graph(on_ranks):
    on_ranks(2, as_one_graph)
