"""What the tests of models on a mesh share. The reference is the plain model in one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import epflow
from epflow.mesh.experts import sharded_experts
from reference_models import VOCABULARY, build

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
# Plans anew after every pass, and takes any gain.
EAGER_REBALANCE = {"window": 1, "min_gain": 0, "spare_slots": 4}
rebalancing = pytest.mark.parametrize("rebalance", [False, EAGER_REBALANCE], ids=["", "rebalance"])
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@functools.cache
def _grid(device_type):
    return init_device_mesh(device_type, (2, 2), mesh_dim_names=("dp", "ep"))


def mesh_of(peers, device, grid=False):
    """With `grid`, the pool's 4 ranks as 2 x 2."""
    device_type = torch.device(device).type
    if device_type == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    if grid:
        return _grid(device_type)
    return DeviceMesh.from_group(peers, device_type, mesh_dim_names=("ep",))


def on_mesh(model, mesh, **options):
    return epflow.parallelize(model, mesh, **{"window_bytes": 1 << 20, "timeout": 60, **options})


def pair(family, mesh, **options):
    """The model on the mesh, and the plain one."""
    return on_mesh(build(family), mesh, **options).train(), build(family).to(
        mesh.device_type
    ).train()


def with_lora(model, seed=1, **targets):
    """Neither factor starts at zero, which would hide the other's gradient."""
    torch.manual_seed(seed)
    config = LoraConfig(r=2, init_lora_weights=False, **{"target_modules": [], **targets})
    return get_peft_model(model, config)


def batch_of(rank, step, device):
    generator = torch.Generator().manual_seed(step * 100 + rank)
    return torch.randint(VOCABULARY, (1 + rank % 2, 5 + 2 * rank), generator=generator).to(device)


def loss_of(model, ranks, step):
    device = next(model.parameters()).device
    batches = [batch_of(rank, step, device) for rank in ranks]
    return sum(model(input_ids=batch, labels=batch).loss for batch in batches) / len(batches)


def sgd(model, **options):
    learning = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.SGD(learning, 0.05, momentum=0.5, **options)


def adam(model, **options):
    # A usual eps would blow rounding errors up to whole steps where a gradient is near zero.
    learning = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(learning, 3e-3, eps=1e-3, **options)


def train(model, optimizer, ranks, steps):
    """An ordinary loop. Gives the gradients' norms."""
    norms = []
    for step in steps:
        loss_of(model, ranks, step).backward()
        norms.append(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def train_both(model, plain, mesh, optimizer_of=sgd, steps=4):
    norms = train(model, optimizer_of(model), [dist.get_rank()], range(steps))
    expected = train(plain, optimizer_of(plain), range(mesh.size()), range(steps))
    torch.testing.assert_close(norms, expected, **CLOSE)
    assert_same_weights(model, plain)


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights_of(model):
    return {name: whole(value).cpu() for name, value in model.state_dict().items()}


def assert_same_weights(model, plain, **close):
    torch.testing.assert_close(weights_of(model), weights_of(plain), **(close or CLOSE))


def assert_same_logits(model, plain):
    batch = batch_of(dist.get_rank(), 9, next(plain.parameters()).device)
    with torch.no_grad():
        logits, expected = (each(input_ids=batch).logits for each in (model, plain))
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def assert_rebalanced(model, rebalance):
    """Without this, a plan that never changed would pass for rebalancing."""
    for sharded in sharded_experts(model) if rebalance else ():
        assert any(each.has_copies for each in sharded.replicas._placements)
