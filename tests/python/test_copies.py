"""`copies=` on the MoE layer and on transformers' models, held to the same without it."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epflow
from epflow._step_gather import barrier
from epflow.balance.copier import Copier
from mesh_cases import CLOSE, EXPERTS, mesh_of, on_mesh, pair, train_both, with_lora
from quantized_models import write_checkpoints
from reference_models import build
from test_huggingface import parallel
from test_quantized import load, logits_of

HIDDEN, TOKENS = 16, 60
CHEAP = {"cost": 1}


def counting_copies(function):
    """Without this, a step that copied nothing would pass for one with copies."""

    @functools.wraps(function)
    def counted(*arguments):
        made, send = [], Copier.send

        def counting(self, copies, *rest):
            made.append((copies >= 0).sum())
            return send(self, copies, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Copier, "send", counting)
            function(*arguments)
        assert sum(made) > 0

    return counted


def group_on(peers, device, **options):
    sizes = {"experts": 7, "topk": 2, "hidden": HIDDEN, "identity_experts": 1, "max_tokens": TOKENS}
    options = {"window_bytes": 1 << 18, "timeout": 60, **sizes, **options}
    return epflow.Group(peers, device=device, **options)


class Model(nn.Module):
    def __init__(self, group, recomputes=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.recomputes = recomputes
        self.layers = nn.ModuleList(epflow.MoE(group, 8, **options) for _ in range(3))

    def last_two(self, x):
        for layer in self.layers[1:]:
            x = x + layer(x)
        return x

    def forward(self, x):
        x = x + self.layers[0](x)
        if self.recomputes is None:
            return self.last_two(x)
        if self.recomputes.startswith("all but "):
            saved = getattr(torch.ops.epflow, self.recomputes.removeprefix("all but ")).default
            contexts = functools.partial(create_selective_checkpoint_contexts, [saved])
            return checkpoint(self.last_two, x, use_reentrant=False, context_fn=contexts)
        return checkpoint(self.last_two, x, use_reentrant=self.recomputes == "reentrant")


def inputs_of(group, step):
    """Tokens lean one way in each step, and rank 1 has none in the second."""
    lean = 2 * torch.randn(HIDDEN, generator=torch.Generator().manual_seed(step))
    generator = torch.Generator().manual_seed(step * 8 + group.rank)
    count = 0 if (step, group.rank) == (1, 1) else TOKENS - group.rank
    return (lean + torch.randn(count, HIDDEN, generator=generator)).to(group.device, group.dtype)


def gradients_of(model, inputs):
    """Both forward passes come before both backward passes, as in a pipeline."""
    model.zero_grad()
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = [model(x) for x in inputs]
    for output in outputs:
        (output.square().sum() / TOKENS / HIDDEN).backward()
    return outputs, [x.grad for x in inputs], [each.grad for each in model.parameters()]


@counting_copies
def training(peers, device, options):
    with group_on(peers, device) as group:
        plain, copied = Model(group, **options), Model(group, copies=CHEAP, **options)
        assert len({id(layer._copier) for layer in copied.layers}) == 1
        for model in (plain, copied):
            model.layers[1].experts.down_proj.requires_grad_(False)
        optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (plain, copied)]
        for step in range(0, 4, 2):
            inputs = [inputs_of(group, step), inputs_of(group, step + 1)]
            found = gradients_of(copied, inputs)
            torch.testing.assert_close(found, gradients_of(plain, inputs), **CLOSE)
            torch.testing.assert_close(gradients_of(copied, inputs), found, rtol=0, atol=0)
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(*map(epflow.full_state_dict, (copied, plain)), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [{}, {"capacity": 6 * TOKENS}, {"recomputes": "reentrant"}, {"recomputes": "by hooks"}],
    ids=str,
)
def test_training_with_copies_equals_training_without(on_ranks, device, options):
    on_ranks(3, training, device, options)


@counting_copies
def selectively(peers, device, saved):
    with group_on(peers, device) as group:
        plain, copied = Model(group), Model(group, f"all but {saved}", copies=CHEAP)
        inputs = [inputs_of(group, 0), inputs_of(group, 1)]
        torch.testing.assert_close(*(gradients_of(m, inputs) for m in (copied, plain)), **CLOSE)


@pytest.mark.parametrize("saved", ["grouped_mm", "dispatch"])
def test_copies_go_with_selective_checkpointing(on_ranks, device, saved):
    on_ranks(3, selectively, device, saved)


class Doubled(nn.Module):
    """Computes a weight in each pass, as LoRA does."""

    def __init__(self):
        super().__init__()
        self.made = []

    def forward(self, weight):
        doubled = 2 * weight
        self.made.append(StorageWeakRef(doubled.untyped_storage()))
        return doubled


@counting_copies
def with_computed_weights(peers, device):
    with group_on(peers, device) as group:
        layer, doubled = Model(group, copies=CHEAP).layers[0], Doubled()
        parametrize.register_parametrization(layer.experts, "down_proj", doubled)
        x = inputs_of(group, 0)
        outputs = [checkpoint(layer, x, use_reentrant=False)]
        assert doubled.made and all(each.expired() for each in doubled.made)
        outputs.append(layer(x))
        for output in outputs:
            output.sum().backward()
        assert all(each.expired() for each in doubled.made)


def test_checkpointing_and_the_backward_pass_free_computed_weights(on_ranks, device):
    on_ranks(3, with_computed_weights, device)


@counting_copies
def compiled_or_cast(peers, device):
    with group_on(peers, device) as group:
        plain, copied = Model(group), copy.deepcopy(Model(group, copies=CHEAP))
        inputs = [inputs_of(group, 0)]
        torch.compiler.reset()
        found = gradients_of(torch.compile(copied, backend="aot_eager"), inputs)
        torch.testing.assert_close(found, gradients_of(plain, inputs), **CLOSE)
        with torch.autocast(group.device.type, torch.bfloat16):
            found, wanted = (gradients_of(each.layers[0], inputs) for each in (copied, plain))
        torch.testing.assert_close(found, wanted, rtol=0.03, atol=1e-3)


def test_copies_go_with_compile_autocast_and_deepcopy(on_ranks, device):
    on_ranks(2, compiled_or_cast, device)


@counting_copies
def beside_a_rebalancer(peers, device):
    with group_on(peers, device) as group:
        options = {"window": 1, "max_moved": 0.5, "min_gain": 0, "channel_bytes": 1 << 16}
        models = Model(group), Model(group, copies=CHEAP, rebalance=options)
        for step in range(3):
            for model in models:
                optimizer = torch.optim.SGD(model.parameters(), 0.05)
                gradients_of(model, [inputs_of(group, step)])
                optimizer.step()
            epflow.commit_rebalancing(models[1])
        torch.testing.assert_close(*map(epflow.full_state_dict, models), **CLOSE)


def test_copies_follow_a_rebalancers_replicas(on_ranks, device):
    on_ranks(3, beside_a_rebalancer, device)


def mismatching(peers, device):
    with group_on(peers, device) as group, torch.no_grad():
        options = {"channel_bytes": 1 << 16}
        layer = Model(group, copies=CHEAP, rebalance=options).layers[0]
        assert layer.group is not group
        x = inputs_of(group, 0)
        wanted = layer(x)
        # The error stays, as does one of a kernel that no call has raised yet.
        with pytest.raises(epflow.errors.MismatchError):
            barrier(layer._copier.group, f"rank {group.rank}'s own")
        with pytest.raises(epflow.errors.MismatchError):
            layer.group.check()
        layer.group.reset()
        torch.testing.assert_close(layer(x), wanted, **CLOSE)


def test_a_rebalanced_layers_group_reaches_the_copiers(on_ranks, device):
    on_ranks(3, mismatching, device)


def parting(peers, device):
    with group_on(peers, device) as group, torch.no_grad():
        model, x = Model(group, copies=CHEAP), inputs_of(group, 0)
        wanted = model(x)
        group.synchronize()
        dist.barrier(peers)
        group.set_timeout(0.2)
        with pytest.raises(epflow.errors.TimeoutError):
            epflow.average_gradients(model) if group.rank else model(x)
            group.synchronize()
        group.set_timeout(60)
        group.reset()
        torch.testing.assert_close(model(x), wanted, **CLOSE)


def test_ranks_that_part_time_out_until_a_reset(on_ranks, device):
    on_ranks(2, parting, device)


def wrapped(peers, device):
    with group_on(peers, device) as group:
        layer, x = Model(group, copies=CHEAP).layers[0], inputs_of(group, 0)
        experts, wanted = layer.experts, layer(x)
        layer.experts = checkpoint_wrapper(experts)
        with pytest.raises(ValueError, match="a CheckpointWrapper around"):
            layer(x)
        layer.experts = experts
        torch.testing.assert_close(layer(x), wanted, **CLOSE)
    with group_on(mesh_of(peers, device), device) as group:
        model = with_lora(Model(group, copies=CHEAP), target_parameters=["experts.down_proj"])
        with pytest.raises(ValueError, match="a ParamWrapper around"):
            model(x)


@pytest.mark.nccl
def test_a_wrapper_around_the_experts_is_refused(on_ranks, device):
    on_ranks(2, wrapped, device)


@counting_copies
def serving(peers, device):
    with group_on(peers, device, dtype=torch.bfloat16, invariant=True) as group, torch.no_grad():
        plain, copied = Model(group).eval(), Model(group, copies=CHEAP).eval()
        for low_latency in (False, True):
            for layer in (*plain.layers, *copied.layers):
                layer.low_latency = low_latency
            x = inputs_of(group, 0)
            assert torch.equal(copied(x), plain(x))
        # The cost is measured, and no copy of so small an expert pays.
        layer = epflow.MoE(group, 8, copies=True)
        assert layer._copier.cost >= 1 and layer._copier.link_bytes_per_second > 0
        assert layer(x).isfinite().all()


def test_invariant_mode_keeps_its_bits(on_ranks, device):
    on_ranks(3, serving, device)


def replaying(peers, device):
    with group_on(peers, device, dtype=torch.bfloat16) as group:
        model = Model(group, copies=CHEAP, capacity=4 * TOKENS)
        fixed = inputs_of(group, 0).requires_grad_()

        def step():
            output = model(fixed)
            learning = [fixed, *model.parameters()]
            return output.detach(), torch.autograd.grad(output.square().mean(), learning)

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                results = step()
            for seed in (2, 3):
                fixed.detach().copy_(inputs_of(group, seed))
                graph.replay()
                torch.testing.assert_close(results, step(), rtol=0, atol=0)
            group.synchronize()


def test_a_training_step_replays_in_a_graph(on_ranks, cuda):
    on_ranks(2, replaying, cuda)


def failing(peers, device):
    with group_on(peers, device) as group, torch.no_grad():
        plain, copied = Model(group), Model(group, copies=CHEAP)
        x = inputs_of(group, 0)
        with pytest.raises(epflow.errors.PeerError if group.rank else ValueError):
            copied.layers[0](x if group.rank else x[:, 1:])
            group.synchronize()
        torch.testing.assert_close(copied(x), plain(x), **CLOSE)

        with pytest.raises(ValueError, match="its options are spare_slots, cost"):
            epflow.MoE(group, 8, copies={"slots": 1})
        with pytest.raises(ValueError, match="a module given as experts"):
            epflow.MoE(group, None, experts=nn.Identity(), copies=True)
        with pytest.raises(ValueError, match="activation with parameters"):
            epflow.MoE(group, 8, activation=nn.PReLU(), copies=True)
        copied.layers[0].experts.register_forward_pre_hook(lambda *arguments: None)
        with pytest.raises(ValueError, match="forward pre-hook"):
            copied(x)

        dist.barrier(peers)
        if group.rank < 2:
            group.mask([2])
            torch.testing.assert_close(copied.layers[1](x), plain.layers[1](x), **CLOSE)
        dist.barrier(peers)


def test_a_refusal_and_a_mask_leave_the_ranks_in_step(on_ranks, device):
    on_ranks(3, failing, device)


@counting_copies
def on_a_mesh(peers, device, family, tool):
    mesh = mesh_of(peers, device, grid=tool == "fsdp")
    model, plain = pair(family, mesh, copies=CHEAP)
    if tool == "lora":
        model, plain = with_lora(model, **EXPERTS), with_lora(plain, **EXPERTS)
    if tool == "fsdp":
        # Where the experts are sharded alone, FSDP hooks the very output of combine.
        for module in (model.model.layers[0].mlp.experts, *model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
    train_both(model, plain, mesh, steps=2)
    with pytest.raises(ValueError, match="rebalance on a mesh"):
        on_mesh(build(family), mesh, copies=True, rebalance=True)


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "tool"), [("gpt_oss", None), ("qwen3_moe", "lora"), ("mixtral", "fsdp")]
)
def test_a_model_on_a_mesh_trains_as_in_one_process(on_ranks, device, family, tool):
    on_ranks(4, on_a_mesh, device, family, tool)


@counting_copies
def generating(peers, device):
    model = parallel("deepseek_v3", peers, device, max_tokens=4, copies=CHEAP)
    prompt = torch.arange(30, device=device)[None, peers.rank() * 9 :] % 5
    settings = {"max_new_tokens": 2 + peers.rank(), "do_sample": False}
    expected = build("deepseek_v3").to(device).generate(prompt, **settings)
    assert torch.equal(model.generate(prompt, **settings), expected)


def test_generate_copies_in_prefill(on_ranks, device):
    on_ranks(3, generating, device)


@counting_copies
def quantized(peers, device, folder):
    plain, copied = (
        logits_of(load(peers, folder, device, invariant=True, copies=each))
        for each in (False, CHEAP)
    )
    assert torch.equal(copied, plain)


@pytest.mark.nccl
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_quantised_experts_keep_their_bits(on_ranks, device, tmp_path, family):
    on_ranks(4, quantized, device, write_checkpoints(tmp_path, family))
