"""The plug-in in SGLang's own modules, in a process of its own. These skip without SGLang."""

import pytest
import torch

from engine_cases import LOADS, needs, switch_on
from epflow import balance
from rank_pool import RankPool

pytestmark = needs("sglang")


def load(peers, folder):
    switch_on("EPFLOW_SGLANG", folder)
    from sglang.srt.plugins import load_plugins

    load_plugins()


@pytest.fixture(scope="module")
def in_sglang(tmp_path_factory):
    pool = RankPool()

    def run(function):
        pool.run(1, load, tmp_path_factory.mktemp("sglang"))
        pool.run(1, function)

    yield run
    pool.stop()


def plans_of(algorithm):
    """Ours and SGLang's, after checking that they have the same form."""
    from sglang.srt.eplb.eplb_algorithms import rebalance_experts

    arguments = {
        "tokens_per_expert": torch.stack([LOADS, LOADS]).int(), "num_physical_experts": 24,
        "num_local_physical_experts": 6, "num_groups": 4, "num_nodes": 2, "algorithm": algorithm,
    }  # fmt: skip
    ours, theirs = rebalance_experts(**arguments), rebalance_experts.__wrapped__(**arguments)
    assert [each.shape[:2] for each in ours] == [each.shape[:2] for each in theirs]
    assert torch.equal(ours[2].sum(1), theirs[2].sum(1))
    return ours, theirs


def every_algorithm(peers):
    from sglang.srt.eplb.eplb_algorithms import EplbAlgorithm

    for algorithm in EplbAlgorithm:
        if "elasticity" not in algorithm.name:
            ours, theirs = plans_of(algorithm)
            groups = 4 if "hierarchical" in algorithm.name else 1
            assert all(map(torch.equal, ours, balance.rebalance_experts(LOADS, 24, groups, 2, 4)))
            ours, theirs = (balance.measure(LOADS, each[0], 4).balance for each in (ours, theirs))
            assert ours.mean() < theirs.mean() * 1.001, algorithm


def test_it_stands_in_for_every_algorithm(in_sglang):
    in_sglang(every_algorithm)


def dead_rank(peers):
    from sglang.srt.elastic_ep.elastic_ep import ElasticEPStateManager as Manager
    from sglang.srt.eplb.eplb_algorithms import EplbAlgorithm

    Manager._instance = Manager._build_state(ep_size=4, device=torch.device("cpu"))
    Manager.instance().active_ranks[1] = 0
    for slot_to_expert, expert_to_slots, _ in plans_of(EplbAlgorithm.elasticity_aware_hierarchical):
        assert not slot_to_expert[:, 6:12].any()
        assert set(expert_to_slots.unique().tolist()) == {-1, *range(6), *range(12, 24)}
        first_slots = expert_to_slots[..., 0]
        assert torch.equal(slot_to_expert.gather(1, first_slots), torch.arange(16).repeat(3, 1))


def test_a_dead_rank_gets_nothing(in_sglang):
    in_sglang(dead_rank)
