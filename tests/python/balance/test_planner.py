"""epflow.balance on arrays and tensors. The planner's own quality is tested in C."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from epflow import balance

LOADS = np.random.default_rng(0).lognormal(size=(3, 32))


def balance_of(loads, slot_to_expert, ranks):
    replicas = np.array([np.bincount(row, minlength=loads.shape[1]) for row in slot_to_expert])
    by_slot = np.take_along_axis(loads / replicas, slot_to_expert, axis=1)
    by_rank = by_slot.reshape(len(loads), ranks, -1).sum(axis=2)
    return by_rank.max(axis=1) / by_rank.mean(axis=1)


def test_a_plan_describes_itself():
    plan = balance.plan(LOADS, 40, 8)
    assert plan.slot_to_expert.shape == (3, 40)
    np.testing.assert_allclose(plan.balance, balance_of(LOADS, plan.slot_to_expert, 8))
    assert (plan.bound <= plan.balance).all() and plan.balance.max() < 1.01
    assert plan.moved.tolist() == [40] * 3 and not plan.grouped.any()
    measured = balance.measure(LOADS, plan, 8)
    np.testing.assert_allclose(measured.balance, plan.balance)
    np.testing.assert_allclose(measured.rank_loads.sum(axis=1), LOADS.sum(axis=1))


@pytest.mark.parametrize("dead_ranks", [(), {1}, np.array([0, 7])])
def test_each_experts_slots_are_listed(dead_ranks):
    plan = balance.plan(LOADS, 48, 8, dead_ranks=dead_ranks)
    table = plan.expert_to_slots()
    assert table.shape == (3, 32, plan.replicas.max())
    for layer, expert in np.ndindex(3, 32):
        slots = np.flatnonzero(plan.slot_to_expert[layer] == expert).tolist()
        assert 1 <= len(slots) == plan.replicas[layer, expert]
        assert table[layer, expert].tolist() == slots + [-1] * (table.shape[2] - len(slots))
    empty = (plan.slot_to_expert.reshape(3, 8, 6) == -1).any(axis=(0, 2))
    assert np.flatnonzero(empty).tolist() == sorted(dead_ranks)


@pytest.mark.parametrize(("share", "most"), [(0, 0), (0.05, 5), (0.29, 29)])
def test_max_moved_is_a_share_of_each_layers_slots(share, most):
    loads = np.random.default_rng(1).lognormal(size=(2, 8, 90))
    old = balance.plan(loads[0], 100, 25)
    new = balance.plan(loads[1], 100, 25, previous=old.slot_to_expert, max_moved=share)
    moved = (new.slot_to_expert != old.slot_to_expert).sum(axis=1)
    assert moved.tolist() == new.moved.tolist() and moved.max() == most


def test_any_layout_and_dtype_gives_the_same_plan():
    counts = (LOADS * 10).astype(np.int64)
    read_only = np.broadcast_to(counts.astype(np.float64), counts.shape)
    strided = np.repeat(counts, 2, axis=1)[:, ::2]
    forms = [counts.tolist(), counts.astype(">u2"), np.asfortranarray(counts), read_only, strided]
    for loads in forms:
        plan = balance.plan(loads, np.int64(40), np.int32(8))
        assert (plan.slot_to_expert == balance.plan(counts, 40, 8).slot_to_expert).all()


def test_no_layers():
    plan = balance.plan(np.zeros((0, 8)), 12, 4)
    assert plan.slot_to_expert.shape == (0, 12) and plan.expert_to_slots().shape == (0, 8, 0)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loads = torch.tensor(LOADS, dtype=torch.bfloat16, device=device, requires_grad=True)
    expected = balance.rebalance_experts(loads.detach().double().cpu().numpy(), 40, 4, 2, 8)
    results = balance.rebalance_experts(loads, 40, 4, 2, 8)
    for result, array in zip(results, expected, strict=True):
        assert result.dtype == torch.int64 and result.device.type == "cpu"
        assert result.tolist() == array.tolist()
    again = balance.rebalance_experts(loads, 40, 4, 2, 8, results[0].to(device))
    assert (again[0] != results[0]).float().mean() < 0.2


def test_planning_does_not_import_torch():
    code = "import epflow, sys; epflow.balance.plan([[1, 2]], 2, 1); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_rebalance_experts_keeps_groups_on_nodes():
    slot_to_expert, expert_to_slots, replicas = balance.rebalance_experts(
        weight=LOADS, num_replicas=40, num_groups=4, num_nodes=2, num_gpus=8
    )
    assert expert_to_slots.shape == (3, 32, replicas.max())
    for node in slot_to_expert.reshape(6, 20):
        assert len(set(node // 8)) == 2


def test_the_caller_is_told_when_groups_are_not_kept():
    with pytest.warns(balance.GroupsIgnoredWarning, match="3 nodes do not divide 8 groups"):
        plan = balance.plan(LOADS, 48, 12, groups=8, nodes=3)
    assert not plan.grouped.any() and plan.replicas.min() == 1


IN_ORDER = np.tile(np.arange(40) % 32, (3, 1))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"loads": LOADS[0]}, ValueError, r"loads is \[32\]"),
        ({"loads": [[1, 2], [3]]}, ValueError, "loads must be"),
        ({"loads": LOADS * 1j}, TypeError, "loads has dtype complex"),
        ({"loads": [[1, 2], [3, np.nan]]}, ValueError, "layer 1, expert 1 is nan"),
        ({"loads": np.zeros((3, 0))}, ValueError, "experts is 0"),
        ({"slots": 24}, ValueError, "fewer than the 32 experts"),
        ({"slots": 2**40}, ValueError, "slots is 1099511627776"),
        ({"slots": 40.0}, TypeError, "slots is 40.0"),
        ({"ranks": 0}, ValueError, "ranks is 0"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"groups": 6, "nodes": 2}, ValueError, "must divide the 32 experts"),
        ({"max_moved": 0.1}, ValueError, "needs a previous plan"),
        ({"previous": IN_ORDER, "max_moved": 10}, ValueError, "a share of the slots"),
        ({"previous": IN_ORDER, "max_moved": np.nan}, ValueError, "a share of the slots"),
        ({"previous": IN_ORDER[:2]}, ValueError, "previous"),
        ({"previous": IN_ORDER + 2**32}, ValueError, "expert 4294967296 in layer 0, slot 0"),
        ({"previous": IN_ORDER / 2}, TypeError, "must be integers"),
        ({"dead_ranks": [8]}, ValueError, "dead_ranks holds 8"),
        ({"dead_ranks": [False, True]}, TypeError, "dead_ranks"),
        ({"dead_ranks": [0, 1]}, ValueError, "6 live ranks have 30 slots"),
    ],
)
def test_refusals(change, error, words):
    with pytest.raises(error, match=words):
        balance.plan(**{"loads": LOADS, "slots": 40, "ranks": 8, **change})


def test_rebalance_experts_needs_equal_ranks():
    with pytest.raises(ValueError, match="num_replicas is 36; it must be a multiple of num_gpus"):
        balance.rebalance_experts(LOADS, 36, 1, 1, 8)


@pytest.mark.parametrize(("slots", "ranks"), [(6, 3), (10, 5), (6, 2), (4, 1)])
def test_rebalance_experts_after_ranks_came_or_went(slots, ranks):
    loads, previous = [[1, 1, 1, 1]], np.array([[3, 1, 2, 0, 1, 3, 0, 2]])
    made, _, replicas = balance.rebalance_experts(loads, slots, 1, 1, ranks, previous)
    assert made.shape == (1, slots) and replicas.min() >= 1
    best = balance.plan(loads, slots, ranks).balance
    np.testing.assert_allclose(balance.measure(loads, made, ranks).balance, best)
    if slots == 2 * ranks:  # the ranks that stay keep most of what they hold
        assert (made[0, :6] == previous[0, :6]).sum() >= 4


@pytest.mark.parametrize("hierarchical", [False, True])
def test_rebalance_experts_as_sglang_calls_it(hierarchical):
    expected = balance.plan(LOADS, 40, 8, groups=4, nodes=1 + hierarchical).slot_to_expert
    by_name = balance.rebalance_experts(LOADS, 40, 4, 2, 8, enable_hierarchical=hierarchical)
    by_place = balance.rebalance_experts(LOADS, 40, 4, 2, 8, hierarchical)
    assert by_name[0].tolist() == by_place[0].tolist() == expected.tolist()


def zipf_loads(seed, layers=1):
    generator = np.random.default_rng(seed)
    return np.stack([generator.permutation(1e6 / np.arange(1, 4097)) for _ in range(layers)])


@pytest.mark.parametrize(("max_moved", "most_balance"), [(0.1, 1.02), (None, 1.002)])
def test_the_largest_layer_is_replanned_quickly(max_moved, most_balance):
    previous = balance.plan(zipf_loads(0), 16384, 1024)
    start = time.process_time()
    made = balance.plan(zipf_loads(1), 16384, 1024, previous=previous, max_moved=max_moved)
    assert time.process_time() - start < 3  # a tenth of that is usual
    assert made.balance[0] < most_balance and made.moved[0] < 16384 // 5


def test_ctrl_c_ends_a_long_call():
    loads, previous = zipf_loads(0, 200), np.tile(np.arange(4096), (200, 4))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, start = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]), time.process_time()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        balance.plan(loads, 16384, 1024, previous=previous)
    timer.join()
    signal.signal(signal.SIGINT, before)
    assert time.process_time() - start < 5
