"""The MoE layer's bias: its dtype, and DeepSeek-V3's update."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import epflow
from epflow.bias import update_biases
from epflow.bootstrap import to_bootstrap
from exchange_cases import EXPERTS, TOPK, make_group
from test_layer import make_layer
from test_layer_routing import inputs_of

RATE = 0.03


def plain_counts(router, bias, rank, seed):
    x, keywords = inputs_of(rank, bias.device, seed, ["mask"])
    ids = ((x @ router.T).sigmoid() + bias).topk(TOPK).indices
    return ids[keywords["mask"].bool()].flatten().bincount(minlength=EXPERTS)


def forward_of(layer, mode):
    torch.compiler.reset()
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True)
    match mode:
        case "ddp":
            return epflow.distributed_data_parallel(layer)
        case "checkpoint":
            return functools.partial(checkpoint, layer, use_reentrant=False)
        case "reentrant":
            return lambda x, mask: checkpoint(lambda x: layer(x, mask=mask), x, use_reentrant=True)
        case "compiled":
            return whole(layer)
        case "checkpoint-of-compiled":
            return functools.partial(checkpoint, whole(layer), use_reentrant=False)
    return layer


def training(peers, device, mode):
    rank, ranks = dist.get_rank(peers), dist.get_world_size(peers)
    if mode == "mesh":
        peers = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "ep"))
    elif mode == "bootstrap":
        peers = to_bootstrap(peers, device)
    with make_group(peers, device) as group:
        # What is dropped still counts.
        options = {"rebalance": True} if mode == "rebalanced" else {"capacity_factor": 0.5}
        layer = make_layer(group, bias=True, bias_update_rate=RATE, **options)
        forward, router = forward_of(layer, mode), layer.router.weight.detach()
        expected = torch.zeros(EXPERTS, device=device)
        for micro_batches in ((2, 6), (3, 7, 10)):
            for seed in micro_batches:
                x, keywords = inputs_of(rank, device, seed, ["mask"])
                forward(x.requires_grad_(), **keywords).sum().backward()
            with torch.no_grad():
                layer.eval()(x)
            layer.train()
            counts = [
                sum(plain_counts(router, expected, each, seed) for seed in micro_batches)
                for each in range(ranks)
            ]
            # The update's sign would hide that every pass had counted twice.
            assert torch.equal(layer._bias_counts, counts[rank])
            update_biases(nn.Sequential(layer))
            expected += layer.bias_update_rate * (sum(counts).double().mean() - sum(counts)).sign()
            torch.testing.assert_close(layer.bias, expected)
            layer.bias_update_rate /= 2
        if mode == "rebalanced":
            epflow.rebalancer_of(layer).close()
        return layer.bias.tolist()


@pytest.mark.parametrize(
    ("ranks", "mode"),
    [
        (1, "plain"),
        (3, "plain"),
        (4, "mesh"),
        *((2, mode) for mode in ("bootstrap", "ddp", "rebalanced", "checkpoint", "reentrant")),
        *((2, mode) for mode in ("compiled", "checkpoint-of-compiled")),
    ],
)
def test_the_bias_update_is_that_of_one_process(on_ranks, device, ranks, mode):
    biases = on_ranks(ranks, training, device, mode)
    assert any(biases[0]) and biases == [biases[0]] * ranks


def stalling(peers, device):
    with make_group(peers, device) as group:
        layer = make_layer(group, bias=True, bias_update_rate=RATE)
        group.set_timeout(0.2)
        if group.rank == 0:
            with pytest.raises(epflow.errors.TimeoutError, match="rank 1 stayed silent"):
                update_biases(layer)
        # It would pair with an all-reduce that rank 0 had left open.
        torch.distributed.barrier(peers)
        group.set_timeout(60)
        group.reset()
        layer(inputs_of(0, device, 0, [])[0])
        update_biases(layer)
        assert layer.bias.any()


def test_the_update_has_the_groups_deadline(on_ranks):
    on_ranks(2, stalling, torch.device("cpu"))


def test_each_layer_and_copy_has_its_own_counts(device):
    with make_group(None, device) as group:
        first = make_layer(group, bias=True, bias_update_rate=RATE)
        model = nn.ModuleList([first, copy.deepcopy(first), make_layer(group, bias=True)])
        model[1](inputs_of(0, device, 0, [])[0])
        update_biases(model)
        assert [bool(layer.bias.any()) for layer in model] == [False, True, False]
        assert first.state_dict().keys() == model[2].state_dict().keys()
        with pytest.raises(ValueError, match="no MoE layer with a bias_update_rate"):
            update_biases(model[2])


def cast_in_place(layer):
    """As the mixed precision of FSDP and DDP does."""
    for buffer in layer.buffers():
        buffer.data = buffer.to(torch.bfloat16)
    return layer


def load_after_a_cast(layer):
    state = copy.deepcopy(layer.state_dict())
    layer.bias.zero_()
    cast_in_place(layer).load_state_dict(state)
    return layer


def load_into_meta(layer):
    state = layer.state_dict()
    layer.to("meta", torch.bfloat16).load_state_dict(state, assign=True)
    return cast_in_place(layer)


CASTS = {
    "bfloat16": lambda layer: layer.bfloat16(),
    "half": lambda layer: layer.half(),
    "parent": lambda layer: nn.Sequential(layer).to(torch.bfloat16)[0],
    "there and back": lambda layer: layer.double().type(torch.bfloat16).float(),
    "through the cpu": lambda layer: layer.to("cpu", torch.bfloat16).to(layer.group.device),
    "copy": lambda layer: copy.deepcopy(layer).bfloat16(),
    "in place": cast_in_place,
    "load after a cast": load_after_a_cast,
    "load into meta": load_into_meta,
}


@pytest.fixture
def close_biases(device):
    with epflow.Group(experts=2, topk=1, hidden=8, device=device) as group:
        layer = epflow.MoE(group, 8, bias=True)
        layer.bias.copy_(torch.tensor([12.0, 12.01]))
        yield layer


def choice_of(layer, forward):
    x = layer.router.weight.new_zeros(1, 8)
    return forward(x, return_routing=True)[1].ids.item()


@pytest.mark.parametrize("cast", CASTS)
def test_the_bias_stays_float32(close_biases, cast):
    expected = close_biases.bias.clone()
    layer = CASTS[cast](close_biases)
    with torch.inference_mode():
        assert choice_of(layer, layer) == 1
    layer.bias.mul_(1)
    torch.testing.assert_close(layer.state_dict()["bias"], expected, rtol=0, atol=0)


def test_a_compiled_layer_sees_through_a_cast(close_biases):
    torch.compiler.reset()
    layer = cast_in_place(close_biases)
    assert choice_of(layer, torch.compile(layer, fullgraph=True, backend="aot_eager")) == 1


def test_an_assigned_bias_is_widened(close_biases):
    state = {name: value.bfloat16() for name, value in close_biases.state_dict().items()}
    close_biases.load_state_dict(state, assign=True)
    assert close_biases.bias.dtype == torch.float32 and close_biases.bias.tolist() == [12, 12]
    assert state["bias"].dtype == torch.bfloat16
