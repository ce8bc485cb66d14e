"""One rank raises at a random point of a training step, and goes on to its next batch.

Each trial must end in an error on all ranks or in right results, and then recover by `reset()`.
EPFLOW_FAULT_TRIALS sets the number of trials, and EPFLOW_FAULT_SEED the first one's seed.
"""

import collections
import contextlib
import os
import random
import sys
import traceback
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

import epflow
from epflow import errors
from epflow._step_gather import barrier
from epflow.balance.layers import live_layers
from epflow.mesh import collectives
from epflow.mesh.experts import sharded_experts
from mesh_cases import mesh_of

TRIALS = int(os.environ.get("EPFLOW_FAULT_TRIALS", "16"))
FIRST_SEED = int(os.environ.get("EPFLOW_FAULT_SEED", "0"))
# From the process group to what `Group` is given.
FORMS = {"process_group": lambda peers: peers, "mesh": lambda peers: mesh_of(peers, "cpu")}

LAYERS, EXPERTS, TOPK, HIDDEN, TOKENS = 3, 6, 2, 16, 12
UPDATES = 6
REBALANCE = {"window": 1, "max_moved": 0.5, "min_gain": 0, "channel_bytes": 1 << 12}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
PHASES = ("forward", "backward", "optimizer", "commit")
# Faults strike at the calls that these make. torch's own bookkeeping would not survive one.
FRAGILE = (os.path.dirname(epflow.__file__), __file__, os.path.join("torch", "optim", "sgd.py"))


def is_starting(frame):
    """torch cannot take back a collective, so docs/faults.md excepts the instant of its start."""
    frames = (each for each, _ in traceback.walk_stack(frame))
    return any(each.f_code is collectives._run.__code__ for each in frames)


class Fault(Exception):
    pass


@dataclass
class Trial:
    seed: int
    ranks: int
    rebalance: bool
    low_latency: bool
    # Whether peers take a PeerError for a batch to skip, or reset at once.
    peers_go_on: bool
    victim: int
    batch: int
    phase: str
    share: float  # of the phase's calls that come before the fault

    @classmethod
    def draw(cls, seed):
        """Seven seeds in a row cover every phase with and without rebalancing."""
        draw, kind = random.Random(seed), seed % 7
        ranks = draw.choice((2, 3))
        return cls(
            seed, ranks, kind < 4, draw.random() < 0.5, draw.random() < 0.5, draw.randrange(ranks),
            draw.randrange(1, 4), PHASES[kind % 4], draw.random(),
        )  # fmt: skip


def batch_of(trial, rank, number):
    """Tokens lean another way in each batch, so that commits move experts."""
    generator = torch.Generator().manual_seed(trial.seed * 100 + number)
    lean = torch.randn(HIDDEN, generator=generator)
    return lean + torch.randn(trial.ranks, TOKENS, HIDDEN, generator=generator)[rank]


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.5)


class Reference:
    """All experts and all ranks' batches in one process."""

    def __init__(self, trial, state):
        self.trial = trial
        self.state = {name: value.clone().requires_grad_() for name, value in state.items()}
        self.optimizer = make_optimizer(self.state.values())

    def forward(self, rank, number):
        x = batch_of(self.trial, rank, number)
        for layer in range(LAYERS):
            router, up, down = (
                self.state[f"{layer}.{name}"]
                for name in ("router.weight", "experts.gate_up_proj", "experts.down_proj")
            )
            scores, ids = (x @ router.T).softmax(-1).topk(TOPK)
            gates, ups = torch.einsum("th,tkih->tki", x, up[ids]).chunk(2, -1)
            x = x + torch.einsum("tk,tki,tkhi->th", scores, silu(gates) * ups, down[ids])
        return x

    def update(self, numbers):
        self.optimizer.zero_grad()
        losses = [self.forward(rank, number).square().mean() for rank, number in enumerate(numbers)]
        torch.stack(losses).mean().backward()
        self.optimizer.step()

    def weights(self):
        return {name: value.detach().clone() for name, value in self.state.items()}


@dataclass
class Log:
    """What happened on one rank."""

    updates: list = field(default_factory=list)  # the batch of each optimizer step that ended
    outputs: list = field(default_factory=list)  # (updates so far, batch, output)
    half_applied: bool = False
    fault: str | None = None
    error: str | None = None


class Run:
    """One rank's training."""

    def __init__(self, trial, group):
        self.trial, self.group, self.log = trial, group, Log()
        torch.manual_seed(trial.seed)
        options = {"rebalance": trial.rebalance and REBALANCE, "low_latency": trial.low_latency}
        self.model = torch.nn.ModuleList(
            epflow.MoE(group, 8, score="softmax", renormalize=False, **options)
            for _ in range(LAYERS)
        )
        if group.mesh is not None:
            epflow.parallelize(self.model, group.mesh)
        self.optimizer = make_optimizer(self.model.parameters())
        self.next_batch, self.calls = 0, 0

    @contextlib.contextmanager
    def phase(self, name, number):
        """Counts the victim's calls in one batch, and raises at one of them in the next."""
        trial = self.trial
        if (name, self.group.rank) != (trial.phase, trial.victim) or number > trial.batch:
            yield
            return
        fatal = int(trial.share * self.calls) if number == trial.batch else -1
        self.calls = 0

        def watch(frame, event, _):
            caller = frame.f_back if event == "call" else frame
            if event not in ("call", "c_call") or frame.f_code.co_name in ("__exit__", "phase"):
                return
            if any(part in caller.f_code.co_filename for part in FRAGILE) and not is_starting(
                caller
            ):
                self.calls += 1
                if self.calls - 1 == fatal:
                    self.log.fault = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                    raise Fault

        sys.setprofile(watch)
        try:
            yield
        except TypeError as error:
            # The extension reports a fault within an array's export as a bad array.
            if self.log.fault is None or "dense tensor" not in str(error):
                raise
            raise Fault from error
        finally:
            sys.setprofile(None)
        if number == trial.batch and self.log.fault is None:
            self.log.fault = "the end of the phase"
            raise Fault

    def step(self):
        number, log = self.next_batch, self.log
        self.next_batch += 1
        self.optimizer.zero_grad()
        x = batch_of(self.trial, self.group.rank, number)
        with self.phase("forward", number):
            for layer in self.model:
                x = x + layer(x)
        log.outputs.append((len(log.updates), number, x.detach()))
        with self.phase("backward", number):
            x.square().mean().backward()
        if self.group.mesh is None:
            epflow.average_gradients(self.model)
        spoilt, log.half_applied = log.half_applied, True
        with self.phase("optimizer", number):
            self.optimizer.step()
            log.updates += [number]
            log.half_applied = spoilt
        if self.trial.rebalance:
            with self.phase("commit", number):
                epflow.commit_rebalancing(self.model, self.optimizer)

    def train(self):
        """Ends after the last update, or at an error that this rank does not pass over."""
        skipped = (Fault, errors.PeerError) if self.trial.peers_go_on else Fault
        try:
            while len(self.log.updates) < UPDATES:
                assert self.next_batch < 2 * UPDATES, "errors go on without breaking the group"
                with contextlib.suppress(skipped):
                    self.step()
            barrier(self.model[0].group, "finish")
        except errors.Error as error:
            self.log.error = type(error).__name__


def gather_logs(peers, log):
    logs = [None] * peers.size()
    dist.all_gather_object(logs, log, peers)
    return logs


def follow(reference, logs, rank, spoilt_from=None):
    """Makes the updates that all ranks have made, and checks this rank's outputs on the way."""
    updates = list(zip(*(log.updates for log in logs), strict=False))[:spoilt_from]
    for made in range(len(updates) + 1):
        for _, number, output in (each for each in logs[rank].outputs if each[0] == made):
            # Outputs after a step that was half applied are lost; an error must have followed.
            if spoilt_from is None or number <= reference.trial.batch:
                torch.testing.assert_close(output, reference.forward(rank, number), **CLOSE)
        if made < len(updates):
            reference.update(updates[made])


def run_trial(peers, form, trial):
    sizes = {"experts": EXPERTS, "topk": TOPK, "hidden": HIDDEN, "max_tokens": TOKENS}
    with epflow.Group(FORMS[form](peers), **sizes, window_bytes=1 << 18, timeout=60) as group:
        run = Run(trial, group)
        reference = Reference(trial, epflow.full_state_dict(run.model))
        group.set_timeout(2)
        run.train()
        if run.log.error:
            group.reset()
        group.set_timeout(60)

        logs = gather_logs(peers, run.log)
        assert logs[trial.victim].fault is not None
        failed = [log.error is not None for log in logs]
        assert all(failed) or not any(failed)
        spoilt = any(log.half_applied for log in logs)
        if group.mesh is not None and trial.phase == "backward":
            # The pass ends with the average, so a fault after that makes its rank miss the step.
            spoilt = any(trial.batch in log.updates for log in logs)
        follow(reference, logs, group.rank, trial.batch if spoilt else None)
        if spoilt:
            assert all(failed), "the ranks' weights have parted without an error"
            epflow.load_full_state_dict(run.model, reference.weights())
            for optimizer in (run.optimizer, reference.optimizer):
                optimizer.state.clear()
        torch.testing.assert_close(epflow.full_state_dict(run.model), reference.weights(), **CLOSE)

        if not any(failed):
            group.reset()
        run.log, run.next_batch = Log(), 50
        for _ in range(3):
            run.step()
        follow(reference, gather_logs(peers, run.log), group.rank)
        torch.testing.assert_close(epflow.full_state_dict(run.model), reference.weights(), **CLOSE)
        lives = live_layers(run.model)
        if trial.rebalance and group.mesh is None:
            assert sum(live.rebalancer.state().rounds for live in lives) > 0
        elif trial.rebalance:
            assert any(
                each.replicas._placements[0].has_copies for each in sharded_experts(run.model)
            )
        for live in lives:
            live.rebalancer.close()
    if spoilt:
        return "an error on all ranks, a reset and a load"
    return "an error on all ranks, and a reset" if all(failed) else "right results"


@pytest.mark.parametrize("form", FORMS)
def test_a_fault_on_one_rank_is_never_silent(on_ranks, form):
    outcomes = collections.Counter()
    for trial in map(Trial.draw, range(FIRST_SEED, FIRST_SEED + TRIALS)):
        try:
            outcomes[on_ranks(trial.ranks, run_trial, form, trial)[0]] += 1
        except AssertionError as error:
            again = f"EPFLOW_FAULT_SEED={trial.seed} EPFLOW_FAULT_TRIALS=1"
            raise AssertionError(f"{trial} failed; repeat it with {again}") from error
    for outcome, count in outcomes.most_common():
        print(f"{count} trials: {outcome}")
