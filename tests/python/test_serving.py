"""Ranks whose passes differ, ranks without a request, and the loop from loads to a plan."""

import json
import time

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow.commands import main
from mesh_cases import EAGER_REBALANCE, EXPERTS, assert_same_logits, batch_of, mesh_of, with_lora
from reference_models import VOCABULARY, build
from test_huggingface import CLOSE, parallel

forms = pytest.mark.parametrize("on_mesh", [False, True], ids=["process_group", "mesh"])


def pair(family, peers, device, on_mesh, **options):
    peers = mesh_of(peers, device) if on_mesh else peers
    return parallel(family, peers, device, **options), build(family).to(device)


def assert_generates_alike(model, plain, device, tokens=3):
    prompt = batch_of(dist.get_rank(), tokens, device)
    found, expected = (each.generate(prompt, max_new_tokens=tokens) for each in (model, plain))
    assert torch.equal(found, expected)


def waiting(peers, device, on_mesh):
    model, plain = pair("qwen3_moe", peers, device, on_mesh, rebalance=EAGER_REBALANCE)
    if on_mesh:
        model, plain = (with_lora(each, **EXPERTS).eval() for each in (model, plain))
    assert_generates_alike(model, plain, device)
    epflow.group_of(model).set_timeout(2)
    with epflow.uneven_ranks(model):
        if peers.rank() == 0:
            # Rank 1 stays in this barrier until these requests have been served.
            for tokens in (2, 5):
                assert_generates_alike(model, plain, device, tokens)
        dist.barrier(peers)
        if peers.rank() == 1:
            time.sleep(3)
            assert_generates_alike(model, plain, device)


@forms
def test_a_rank_without_a_request_serves_and_never_times_out(on_ranks, device, on_mesh):
    on_ranks(3, waiting, device, on_mesh)


def skipping(peers, device, on_mesh):
    model, plain = pair("mixtral", peers, device, on_mesh, max_tokens=4)
    # The layers that a rank calls, and the tokens of each.
    calls = [[(1, 2), (1, 3), (0, 1), (1, 9)], [(0, 1), (0, 2)], [(0, 2), (1, 4), (0, 0), (1, 1)]]
    with epflow.uneven_ranks(model):
        for layer, tokens in calls[peers.rank()]:
            x = torch.randn(1, tokens, 32, device=device)
            found = model.model.layers[layer].mlp(x)
            if tokens:
                torch.testing.assert_close(found, plain.model.layers[layer].mlp(x), **CLOSE)


@forms
def test_ranks_may_run_any_layers_in_any_order(on_ranks, device, on_mesh):
    on_ranks(3, skipping, device, on_mesh)


def failing_between_layers(peers, device):
    model, plain = pair("mixtral", peers, device, False)
    batch, group = batch_of(0, 0, device), epflow.group_of(model)

    def fail(*arguments):
        hook.remove()
        raise MemoryError

    if peers.rank() == 1:
        hook = model.model.layers[1].register_forward_pre_hook(fail)
        with pytest.raises(MemoryError):
            model.generate(batch, max_new_tokens=3)
        hook = model.model.layers[1].register_forward_pre_hook(fail)
        with pytest.raises(MemoryError):
            model(batch)
    else:
        assert_generates_alike(model, plain, device)
    with pytest.raises(epflow.errors.MismatchError):
        model(batch)
        group.synchronize()
    with epflow.uneven_ranks(model):
        group.reset()
        assert_generates_alike(model, plain, device)


def test_a_failure_between_layers_never_pairs_different_ones(on_ranks, device):
    on_ranks(2, failing_between_layers, device)


def masked(peers, device, on_mesh):
    rebalance = on_mesh and EAGER_REBALANCE
    model, plain = pair("mixtral", peers, device, on_mesh, rebalance=rebalance)
    assert_generates_alike(model, plain, device)
    if peers.rank() != 2:
        assert epflow.group_of(model).mask([2]) == [2]
        with torch.no_grad():
            for layer in plain.model.layers:
                layer.mlp.experts.down_proj[6:] = 0
        assert_generates_alike(model, plain, device)
    dist.barrier(peers)


@forms
def test_survivors_generate_without_a_masked_rank(on_ranks, device, on_mesh):
    on_ranks(3, masked, device, on_mesh)


def under_autocast(peers, device, on_mesh):
    model, _ = pair("mixtral", peers, device, on_mesh)
    group, sent = epflow.group_of(model), set()
    dispatch = group.dispatch
    group.dispatch = lambda x, *rest, **named: sent.add(x.dtype) or dispatch(x, *rest, **named)
    batch = batch_of(peers.rank(), 0, device)
    with torch.autocast(device.type, torch.bfloat16):
        model(batch, labels=batch).loss.backward()
    with epflow.uneven_ranks(model):
        if peers.rank() == 0:
            with torch.autocast(device.type, torch.bfloat16):
                model.generate(batch, max_new_tokens=2)
    assert sent == {torch.bfloat16}


@forms
def test_rows_travel_in_autocasts_dtype(on_ranks, device, on_mesh):
    on_ranks(2, under_autocast, device, on_mesh)


def padded_batch(rank, device):
    """104 tokens, padded to 174."""
    tokens = torch.randint(VOCABULARY, (3, 58), generator=torch.Generator().manual_seed(rank))
    mask = torch.arange(58) >= torch.tensor([0, 28, 42])[:, None]
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def recording(peers, device, on_mesh, path):
    model, plain = pair("qwen3_moe", peers, device, on_mesh)
    with epflow.record_loads(model, path) as loads:
        model.generate(**padded_batch(peers.rank(), device), max_new_tokens=1)
    expected = torch.zeros_like(loads)
    for batch in (padded_batch(rank, device) for rank in range(peers.size())):
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        routers = plain(**batch, position_ids=positions, output_router_logits=True).router_logits
        for layer, logits in enumerate(routers):
            ids = logits[batch["attention_mask"].flatten() == 1].topk(3).indices
            expected[layer] += ids.flatten().bincount(minlength=10)
    assert torch.equal(loads, expected) and loads[0].sum() == 104 * 3 * peers.size()


def from_plan(peers, device, on_mesh, path):
    model, plain = pair("qwen3_moe", peers, device, on_mesh, rebalance={"plan": path})
    if on_mesh:
        plan = torch.from_numpy(model.model.layers[0].mlp.experts._epflow_sharded.replicas.plan)
    else:
        plan = epflow.rebalancer_of(model).plan()
    assert_same_logits(model, plain)
    assert_generates_alike(model, plain, device)
    return [[expert for expert in row if expert >= 0] for row in plan.tolist()]


@forms
def test_recorded_loads_give_a_plan_to_start_from(on_ranks, device, on_mesh, tmp_path):
    loads, plan = tmp_path / "loads.csv", tmp_path / "plan.json"
    on_ranks(2, recording, device, on_mesh, loads)
    assert main(["plan", str(loads), "--slots", "14", "--ranks", "2", "-o", str(plan)]) == 0
    expected = json.loads(plan.read_text())["physical_to_logical_map"]
    assert on_ranks(2, from_plan, device, on_mesh, plan) == [expected] * 2


def padding_as_load(peers, device, on_mesh):
    model, plain = pair("qwen3_moe", peers, device, on_mesh, rebalance=True)
    batch = padded_batch(peers.rank(), device)
    with torch.no_grad():
        for _ in range(1 + on_mesh):  # on a mesh, a step ends when the next begins
            torch.testing.assert_close(model(**batch).logits, plain(**batch).logits, **CLOSE)
    epflow.group_of(model).synchronize()
    if on_mesh:
        counter = model.model.layers[0].mlp.experts._epflow_sharded.replicas._balancer
    else:
        counter = epflow.rebalancer_of(model)
    assert counter.loads().window.sum(1).tolist() == [104 * 3] * 2


@forms
def test_padding_is_no_load(on_ranks, device, on_mesh):
    on_ranks(2, padding_as_load, device, on_mesh)


def new_weights(peers, device):
    model, plain = pair("mixtral", peers, device, True, rebalance=EAGER_REBALANCE | {"window": 3})
    with epflow.uneven_ranks(model):
        for _ in range(3):
            assert_generates_alike(model, plain, device, tokens=4)
            dist.barrier(peers)
            for each in (model, plain):
                each.model.layers[0].mlp.experts.down_proj.data.mul_(-2)
            dist.barrier(peers)


def test_copies_follow_weights_that_change_between_requests(on_ranks, device):
    on_ranks(2, new_weights, device)


def own_steps(peers, device):
    model, plain = pair("mixtral", peers, device, False)
    group = epflow.group_of(model)
    with epflow.uneven_ranks(model):
        for _ in range(2):
            time.sleep(0.1 * peers.rank())
            assert_generates_alike(model, plain, device, tokens=1 + peers.rank())
            for _ in range(2):
                time.sleep(0.05)
                assert sum(group.measure(torch.tensor([[0, 7]], device=device)).counts) == 2
        group.reset()
        if peers.rank() == 0:
            assert_generates_alike(model, plain, device)
        dist.barrier(peers)


def test_the_callers_own_steps_pause_the_serving(on_ranks, device):
    on_ranks(2, own_steps, device)
