"""A failure in the step of a plan switch, and passes that end background rebalancing."""

import gc
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow import errors
from exchange_cases import make_group
from test_layer import make_layer
from test_rebalance import OPTIONS, PATIENCE, inputs_of, serve_until_moved


def count_plans(peers, layer):
    plans = [None] * peers.size()
    dist.all_gather_object(plans, epflow.rebalancer_of(layer).plan().tolist(), peers)
    return len(set(map(str, plans)))


def part_the_plans(peers, layer):
    """Rank 1 fails just before the end of each step, until its peers switch in one."""
    live = epflow.balance.layers.live_layers(layer)[0]
    for step in range(PATIENCE):
        layer(inputs_of(layer.group, step))
        if peers.rank() == 1:
            live.end_layer = lambda *_: 1 / 0
            with pytest.raises(ZeroDivisionError):
                layer(inputs_of(layer.group, step))
            del live.end_layer
        else:
            layer(inputs_of(layer.group, step))
        layer.group.synchronize()
        if count_plans(peers, layer) > 1:
            return
        time.sleep(0.002)
    raise AssertionError("the plans never differed")


def recovering(peers, device, cure):
    with make_group(peers, device) as group, torch.no_grad():
        plain, layer = make_layer(group).eval(), make_layer(group, rebalance=OPTIONS).eval()
        state, x = epflow.full_state_dict(plain), inputs_of(group, 0)
        part_the_plans(peers, layer)
        for act in cure:
            if act == "reset":
                group.reset()
            elif act == "mask":
                assert group.mask() == []
            elif act == "load":
                epflow.load_full_state_dict(layer, state)
            else:
                with pytest.raises(errors.MismatchError if group.rank == 1 else errors.PeerError):
                    layer(x)
                    group.synchronize()
        assert count_plans(peers, layer) == 1
        torch.testing.assert_close(epflow.full_state_dict(layer), state, rtol=0, atol=0)
        serve_until_moved(peers, layer, layer, plain)
        epflow.rebalancer_of(layer).close()


@pytest.mark.parametrize(
    "cure", ["reset", "reset load", "mask load", "load fail reset load", "load reset fail load"]
)
def test_ranks_come_back_to_one_plan(on_ranks, device, cure):
    on_ranks(2, recovering, device, cure.split())


def dropping_a_layer(peers, device):
    with make_group(peers, device) as group, torch.no_grad():
        plain = make_layer(group).eval()
        layers = [make_layer(group, rebalance=OPTIONS).eval() for _ in range(4)]
        kept = layers.pop()
        part_the_plans(peers, kept)
        del layers[group.rank]
        gc.collect()
        group.reset()
        assert count_plans(peers, kept) == 1
        serve_until_moved(peers, kept, kept, plain)
        epflow.rebalancer_of(kept).close()


def test_a_reset_passes_over_layers_that_some_ranks_have_freed(on_ranks, device):
    on_ranks(2, dropping_a_layer, device)


def test_an_evaluation_with_gradients_warns_once(device):
    with make_group(None, device) as group:
        layer, x = make_layer(group, rebalance=True).eval(), inputs_of(group, 0)
        with torch.no_grad():
            layer(x)
        with pytest.warns(RuntimeWarning, match="ended background rebalancing"):
            layer(x)
        assert not epflow.rebalancer_of(layer).state().running
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            layer(x)
            make_layer(group, rebalance=True)(x)
            make_layer(group, rebalance={"background": False}).eval()(x)
