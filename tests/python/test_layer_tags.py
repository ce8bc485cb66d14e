"""Ranks never pair different MoE layers, and correct programs never fail that check."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import epflow
from epflow import errors
from epflow.bootstrap import to_bootstrap
from exchange_cases import batch_of, make_group
from test_layer import check_against_plain, make_layer

compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def stack_of(group, cloned, **options):
    first = make_layer(group, **options)
    make = (
        functools.partial(copy.deepcopy, first) if cloned else lambda: make_layer(group, **options)
    )
    return [make() for _ in range(2)]


def assert_mismatch(group, call):
    with pytest.raises(errors.MismatchError):
        call()
        group.synchronize()
    group.reset()


def check_all(layers):
    for layer in layers:
        check_against_plain(layer, layer)


def skipping(peers, device, cloned, compiles, options):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layers = stack_of(group, cloned, **options)
        calls = [compile_whole(layer) if compiles else layer for layer in layers]
        x = batch_of(0, device).x
        expected = calls[0](x)
        # Rank 1 has raised between the layers, and gone on to its next batch.
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_mismatch(group, lambda: calls[1 - group.rank](x))
            outputs = [call(x) for call in calls]
        assert torch.equal(outputs[0], expected)
        assert_mismatch(group, outputs[group.rank].sum().backward)
        check_all(layers)


@pytest.mark.parametrize("cloned", [False, True], ids=["constructed", "cloned"])
@pytest.mark.parametrize(
    ("compiles", "options"),
    [(False, {}), (False, {"low_latency": True}), (True, {})],
    ids=["exact", "latency", "compiled"],
)
def test_different_layers_do_not_pair_in_either_pass(on_ranks, device, cloned, compiles, options):
    on_ranks(2, skipping, device, cloned, compiles, options)


def first_calls(peers, device):
    with make_group(peers, device) as group:
        x, first = batch_of(0, device).x, make_layer(group)
        group.reset()
        for other in (make_layer(group), copy.deepcopy(first), make_layer(group, tag=0)):
            assert_mismatch(group, functools.partial((first, other)[group.rank], x))


def test_different_layers_do_not_pair_in_their_first_call(on_ranks, device):
    on_ranks(2, first_calls, device)


def cloned_under_inductor(peers, device):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layers = stack_of(group, cloned=True, low_latency=True)
        model, x = nn.Sequential(*layers), batch_of(0, device).x
        # Only rank 0 compiles, so its tags are held to eager ones.
        forward = torch.compile(model, fullgraph=True) if group.rank == 0 else model
        with torch.no_grad():
            torch.testing.assert_close(forward(x), model(x))


def test_copies_have_the_same_tags_under_inductor(on_ranks, device):
    on_ranks(2, cloned_under_inductor, device)


def acting_alone(peers, device):
    with make_group(peers, device) as group:
        first = make_layer(group)
        alone = [copy.deepcopy(first), make_layer(group, tag=7)] if group.rank == 0 else []
        twin = copy.deepcopy(first)
        with pytest.raises(errors.PeerError if alone else TypeError):
            twin(batch_of(0, device).x if alone else None)
            group.synchronize()
        if device.type == "cuda":
            group.reset()
        check_all([copy.deepcopy(first), first, twin, make_layer(group)])


def test_a_rank_may_copy_a_layer_or_be_refused_alone(on_ranks, device):
    on_ranks(2, acting_alone, device)


def rejoining(peers, device, rebuilds, own_bootstrap):
    bootstrap = to_bootstrap(peers, device) if own_bootstrap else peers

    def build():
        return [make_layer(group), *stack_of(group, cloned=True)]

    def run(layers):
        outputs = [layer(batch_of(0, device).x) for layer in layers]
        group.synchronize()
        return outputs

    group = make_group(bootstrap, device)
    layers = build()
    expected = run(layers[::-1])
    dist.barrier(peers)  # rank 1 ends its step before it is masked
    if group.rank == 1:
        group.close()
        group = make_group(bootstrap, device)
        layers = build()
    else:
        group.mask([1])
        group.rejoin(bootstrap)
        layers = build() if rebuilds else layers
    torch.testing.assert_close(run(layers), expected)
    torch.testing.assert_close(run(build()), expected)
    group.close()


@pytest.mark.parametrize(
    ("rebuilds", "own_bootstrap"), [(False, False), (True, False), (True, True)]
)
def test_a_replacement_builds_its_layers_afresh(on_ranks, device, rebuilds, own_bootstrap):
    on_ranks(2, rejoining, device, rebuilds, own_bootstrap)


def test_a_bad_tag_is_refused():
    with make_group(None, "cpu") as group, pytest.raises(ValueError, match="tag is -1"):
        epflow.MoE(group, 8, tag=-1)
