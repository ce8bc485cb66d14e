"""The bindings of the balancer and the rebalancer. The C tests hold the algorithms."""

import copy
import gc
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import epflow
from epflow.balance import Balancer, BalancerState, Rebalancer
from epflow.errors import ArgumentError, MismatchError, PeerError

EXPERTS, LAYERS, HIDDEN, TOKENS = 12, 2, 8, 16
PATIENCE = 5000


def test_replicas_go_round_robin_and_loads_add_up(device):
    with Balancer(3, layers=2, plan=[[0, 1, 2, 0]] * 2, window=2, decay=0.5, device=device) as own:
        ids = torch.tensor([[0, 1], [0, -1], [0, 2], [1, 1]], device=device)
        real = torch.tensor([3], dtype=torch.int32, device=device)
        pin = torch.empty(3, dtype=torch.int32, device=device)
        slots = own.route(ids, 1, real_tokens=real, pin=pin)
        assert slots.tolist() == [[0, 1], [3, -1], [0, 2], [-1, -1]]
        assert own.route(ids[:1].int(), 1).tolist() == [[3, 1]]
        assert torch.equal(own.route(ids, 1, real_tokens=real, pin=pin, repeat=True), slots)
        assert own.counts().tolist() == [[0, 0, 0], [4, 2, 1]]
        own.end_step()
        own.count(ids)
        own.end_step()
        own.set_counting(False)
        own.count(ids)
        own.end_step()
        own.counts().cpu()  # waits for the steps
        window, decayed = own.loads()
        assert window.tolist() == [[3, 3, 1], [4, 2, 1]]
        assert decayed.tolist() == [[3, 3, 1], [2, 1, 0.5]]
        assert own.state() == BalancerState(3, 2, 0, False)


def test_plans_switch_at_a_step_or_at_once(device):
    with Balancer(2, slots=3, device=device) as own:
        ids = torch.tensor([[1]], device=device)
        own.stage([[1, -1, 0]])
        own.switch(2)
        with pytest.raises(ValueError, match="pending"):
            own.stage([[0, 1, 1]])
        found = []
        for _ in range(3):
            found.append(own.route(ids).item())
            own.end_step()
        assert found == [1, 1, 0] and own.state().switched_step == 2
        own.stage(np.array([[0, 0, 1]]))
        own.switch()
        assert own.route(ids).item() == 2


@pytest.mark.parametrize("learns", [False, True])
def test_fused_gating_is_gating_then_routing(device, learns):
    rule = {"score": "sigmoid", "groups": 4, "keep_groups": 2, "renormalize": True, "scale": 2.5}
    logits = torch.randn(40, 16, generator=torch.Generator().manual_seed(0)).to(device)
    rule["bias"] = logits[0].clone()
    fused, apart = (Balancer(16, slots=24, device=device) for _ in range(2))
    weights, ids, slots = fused.gate(logits.requires_grad_(learns), 3, **rule)
    torch.testing.assert_close((weights, ids), epflow.gate(logits, 3, **rule), rtol=0, atol=0)
    assert torch.equal(slots, apart.route(ids)) and weights.requires_grad == learns
    assert torch.equal(fused.counts(), apart.counts())


def summed_loads(peers):
    own = Balancer(3, rank=peers.rank(), ranks=peers.size())
    own.count(torch.tensor([[peers.rank(), 2]]))
    own.end_step()
    assert own.loads(peers, summed=True).window.tolist() == [[1, 1, 2]]
    own.end_step(torch.ones(1, 2, 3, dtype=torch.int32))
    assert own.loads().window.sum() == 2 + 6


def test_loads_sum_over_ranks(on_ranks):
    on_ranks(2, summed_loads)


def test_bad_arguments_and_views_that_outlive_their_balancer():
    with pytest.raises(ValueError, match="slots is 2"):
        Balancer(3, slots=2)
    with pytest.raises(ValueError, match="prefer is 'near'"):
        Balancer(3, prefer="near")
    own = Balancer(3)
    with pytest.raises(ValueError, match="layer is 1"):
        own.route(torch.zeros(1, 1, dtype=torch.int64), 1)
    with pytest.raises(TypeError, match="ids has dtype"):
        own.route(torch.zeros(1, 1))
    with pytest.raises(TypeError, match="scores"):
        own.gate(torch.zeros(1, 3), 1, scores="sigmoid")
    with pytest.raises(TypeError, match="copied"):
        copy.deepcopy(own)
    own.count(torch.tensor([[2]]))
    counts = own.counts()
    own.close()
    with pytest.raises(ValueError, match="closed"):
        own.end_step()
    del own
    gc.collect()
    assert counts.tolist() == [[0, 0, 1]]


class Engine:
    """Experts that are a transposed FP8 matrix and a scale, driven as another engine would."""

    def __init__(self, peers, device, **options):
        generator = torch.Generator().manual_seed(0)
        self.peers, self.device, self.steps = peers, device, 0
        self.host = [
            [
                torch.randn(EXPERTS, 5, HIDDEN, generator=generator).to(torch.float8_e4m3fn).mT,
                torch.rand(EXPERTS, generator=generator, dtype=torch.float64),
            ]
            for _ in range(LAYERS)
        ]
        self.own = own = Rebalancer(
            peers, experts=EXPERTS, layers=LAYERS, window=5, device=device, **options
        )
        self.group = epflow.Group(
            peers, experts=own.slots, topk=1, hidden=HIDDEN, max_tokens=TOKENS, window_bytes=0,
            max_statistics=len(own.report), device=device,
        )  # fmt: skip
        experts = own.plan()[:, own.first_slot :][:, : own.local_slots]
        self.tensors = [
            [
                codes.mT.view(torch.uint8)[held].view(codes.dtype).to(device).mT,
                scale[held].to(device),
            ]
            for (codes, scale), held in zip(self.host, experts, strict=True)
        ]

    def step(self):
        generator = torch.Generator().manual_seed(self.steps * 8 + self.own.rank)
        ids = (torch.rand(TOKENS, 1, generator=generator) ** 3 * EXPERTS).long()
        x = torch.zeros(TOKENS, HIDDEN, device=self.device)
        for layer, (tensors, host) in enumerate(zip(self.tensors, self.host, strict=True)):
            rows, handle = self.group.dispatch(
                x, self.own.route(ids.to(self.device), layer), low_latency=True, layout="padded",
                statistics=self.own.report, receipt=["statistics"],
            )  # fmt: skip
            output = self.group.combine(rows + self.rows_of(*tensors)[:, None], handle)
            torch.testing.assert_close(output.cpu(), self.rows_of(*host)[ids[:, 0]])
        self.own.end_step(handle.receipt["statistics"])
        self.steps += 1

    @staticmethod
    def rows_of(codes, scale):
        return codes.float().sum(2) * scale.float()[:, None]

    def step_until(self, condition):
        for _ in range(PATIENCE):
            holds = torch.tensor(int(condition()))
            dist.all_reduce(holds, dist.ReduceOp.MIN, self.peers)
            if holds:
                return self.own.check()
            self.step()
        raise AssertionError("the condition never held")


def following_the_load(peers, device, source):
    engine = Engine(peers, device, source=source)
    own = engine.own
    first_plan = own.plan()
    own.start(engine.tensors, engine.host if source == "host" else None)
    engine.step_until(lambda: own.state().sweeps >= 2)
    assert own.state().moved_slots > 0 and own.state().running
    # The first plan gives one rank 1.12 times its share of this load.
    assert (own.plan() != first_plan).any(1).all() and own.state().balance_planned < 1.05
    own.stop()
    engine.group.close()
    own.close()


@pytest.mark.parametrize("source", ["peers", "host"])
def test_any_tensors_follow_the_load(on_ranks, device, source):
    on_ranks(2, following_the_load, device, source)


def copying_by_hand(peers, device):
    engine = Engine(peers, device, source="caller", installs_only=True, spare_slots=0)
    own = engine.own
    own.start()
    own.install([list(reversed(range(EXPERTS)))] * LAYERS)

    def copy_what_waits():
        for move in (moves := own.moves()):
            pairs = zip(engine.tensors[move.layer], engine.host[move.layer], strict=True)
            for tensor, host in pairs if move.to_rank == own.rank else ():
                tensor[move.to_slot] = host[move.expert]
        if moves:
            engine.group.synchronize()
            own.finish_moves()
        return not own.state().install_pending

    engine.step_until(copy_what_waits)
    assert set(own.plan()[1, : own.local_slots].tolist()) == {-1, *range(EXPERTS // 2, EXPERTS)}
    engine.group.close()
    own.close()


def test_the_caller_installs_and_copies(on_ranks, device):
    on_ranks(2, copying_by_hand, device)


def refusing(peers):
    rank = peers.rank()
    with pytest.raises(ArgumentError if rank else PeerError):
        Rebalancer(peers, experts=4, source="disk" if rank else "peers")
    with pytest.raises(MismatchError, match="window is 2 on rank 1"):
        Rebalancer(peers, experts=4, window=1 + rank)
    own = Rebalancer(peers, experts=4)
    good = torch.zeros(own.local_slots, 6)
    with pytest.raises(ValueError, match="one piece"):
        own.start([[good[:, ::2]]])
    with pytest.raises(ValueError, match="1 lists of tensors"):
        own.start([good])
    with pytest.raises(ValueError, match=r"host\[0\]\[0\] must have the dtype"):
        own.start([[good]], [[torch.zeros(4, 3, dtype=torch.float64)]])
    with pytest.raises(ArgumentError if rank else PeerError):
        own.commit([[good[rank:]]])
    with pytest.raises(TypeError if rank else PeerError):
        own.sum_replicas([[good.double() if rank else good]])
    with pytest.raises(ValueError, match="leaves 3 slots"):
        own.drop_ranks([1 - rank])
    own.commit([[good]])

    # No close: the thread must end before the tensors go, though a view of the report is left.
    own.start([[good]])
    report = own.report
    del own
    gc.collect()
    time.sleep(0.01)
    assert report[0] == 1


def test_a_refusal_reaches_all_ranks(on_ranks):
    on_ranks(2, refusing)
