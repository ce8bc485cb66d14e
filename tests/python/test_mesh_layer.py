"""`MoE` on a mesh, against the same layers on a single rank."""

import functools

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard

import epflow
from mesh_cases import (
    CLOSE,
    adam,
    assert_rebalanced,
    assert_same_weights,
    mesh_of,
    rebalancing,
    whole,
)

pytestmark = pytest.mark.nccl

HIDDEN = 16
ALONE = epflow.Bootstrap(0, 1, bytes)


class Scaling(nn.Module):
    """A caller's experts."""

    def __init__(self, group):
        super().__init__()
        all_experts = torch.randn(group.experts, HIDDEN, HIDDEN).to(group.device) / 4
        self.weight = nn.Parameter(all_experts[group.first_expert :][: group.local_experts].clone())

    def forward(self, rows, offsets):
        return epflow.grouped_linear(rows, self.weight, offsets).tanh()


class Model(nn.Module):
    def __init__(self, peers, device, experts, own_module=False, **options):
        super().__init__()
        sizes = {"topk": 2, "hidden": HIDDEN, "identity_experts": 1, "window_bytes": 1 << 18}
        group = epflow.Group(peers, experts=experts, device=device, timeout=60, **sizes)
        torch.manual_seed(0)
        self.first = nn.Linear(HIDDEN, HIDDEN).to(device)
        self.layers = nn.ModuleList(
            epflow.MoE(group, None, experts=Scaling(group))
            if own_module
            else epflow.MoE(group, 8, shared=nn.Linear(HIDDEN, HIDDEN).to(device), **options)
            for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return x


def loss_of(model, ranks, step, device):
    generators = (torch.Generator().manual_seed(10 * step + rank) for rank in ranks)
    batches = [1 + torch.randn(9, HIDDEN, generator=each).to(device) for each in generators]
    return sum(model(x).square().mean() for x in batches) / len(batches)


def train_both(model, alone, ranks, device):
    for each, own in ((model, [dist.get_rank()]), (alone, range(ranks))):
        optimizer = adam(each)
        for step in range(4):
            loss_of(each, own, step, device).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, alone)


def training(peers, device, tool, rebalance):
    mesh = mesh_of(peers, device, grid=peers.size() == 4)
    make = functools.partial(Model, experts=7 if peers.size() == 3 else 8, own_module=tool == "own")
    model, alone = make(mesh, device, rebalance=rebalance), make(ALONE, device)
    epflow.parallelize(model, mesh)
    if tool == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
    elif tool == "compile":
        torch.compiler.reset()
        for layer in model.layers:
            layer.compile(backend="aot_eager", fullgraph=not rebalance)
    elif tool == "lora":
        config = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], r=2)
        model, alone = (torch.manual_seed(1) and get_peft_model(m, config) for m in (model, alone))
    train_both(model, alone, mesh.size(), device)
    assert_rebalanced(model, rebalance)


@rebalancing
@pytest.mark.parametrize(("ranks", "tool"), [(3, None), (4, "fsdp"), (2, "compile"), (2, "lora")])
def test_layers_train_as_on_one_rank(on_ranks, device, ranks, tool, rebalance):
    on_ranks(ranks, training, device, tool, rebalance)


def test_a_callers_experts_become_dtensors(on_ranks, device):
    on_ranks(4, training, device, "own", False)


def without_parallelize(peers, device):
    model, alone = Model(mesh_of(peers, device, grid=True), device, 8), Model(ALONE, device, 8)
    loss_of(model, [dist.get_rank()], 0, device).backward()
    loss_of(alone, range(4), 0, device).backward()

    def assert_same_gradients(found, expected):
        for mine, theirs in zip(found.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close(whole(mine.grad), theirs.grad, **CLOSE)

    assert_same_gradients(model.layers, alone.layers)
    with pytest.warns(RuntimeWarning, match=r"parallelize\(model, mesh\)"):
        torch.optim.SGD(model.parameters(), 0).step()
    epflow.average_gradients(model)
    assert_same_gradients(model, alone)


def test_a_layer_averages_its_own_gradients_and_warns_of_others(on_ranks, device):
    on_ranks(4, without_parallelize, device)
