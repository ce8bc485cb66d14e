"""The waits outside dispatch and combine end at the deadline, on abort and on Ctrl-C."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow import errors
from epflow._deadline import Deadline
from epflow._store_gather import StoreAllGather
from epflow.balance import Balancer, Rebalancer
from epflow.bootstrap import _gather_by_collective, wait
from exchange_cases import EXPERTS, make_group
from test_huggingface import CLOSE
from test_layer import make_layer
from test_rebalance import OPTIONS, inputs_of

SHORT = 0.5
# A second is promised. The rest is for a busy machine.
MARGIN = 3
ENDINGS = {
    "timeout": errors.TimeoutError,
    "abort": errors.AbortedError,
    "ctrl_c": KeyboardInterrupt,
}


@contextlib.contextmanager
def ended_by(ending, owner=None):
    """The block must end soon, in the way named. `owner` is a group or a rebalancer."""
    acts = {
        "timeout": lambda: owner is None or owner.set_timeout(SHORT),
        "abort": lambda: owner.abort(),
        "ctrl_c": lambda: os.kill(os.getpid(), signal.SIGINT),
    }
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, start = threading.Timer(0.3, acts[ending]), time.monotonic()
    timer.start()
    with pytest.raises(ENDINGS[ending]) as caught:
        yield
    assert time.monotonic() - start < SHORT + MARGIN
    assert ending != "timeout" or re.search(r"1(, 2)? stayed silent", str(caught.value))
    timer.join()
    signal.signal(signal.SIGINT, before)
    if owner is not None:
        owner.set_timeout(60)


def assert_in_step(peers):
    """epflow has left nothing under way that would pair with this."""
    total = torch.tensor([peers.rank() + 1])
    dist.all_reduce(total, group=peers)
    assert total.item() == sum(range(peers.size() + 1))


def assert_trains_alike(group, layer):
    plain, x = make_layer(group), inputs_of(group, 0)
    for each in (plain, layer):
        each.zero_grad()
        each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), 1).step()
    epflow.commit_rebalancing(layer)
    torch.testing.assert_close(*map(epflow.full_state_dict, (layer, plain)), **CLOSE)


def creating(peers, device, ending):
    timeout = SHORT if ending == "timeout" else 60
    make_group(peers, device).close()  # starting CUDA takes seconds
    for create in (
        lambda device: make_group(peers, device, timeout=timeout),
        lambda device: Rebalancer(peers, experts=EXPERTS, device=device, timeout=timeout),
    ):
        if peers.rank() == 1:
            with pytest.raises(ValueError, match="device is meta"):
                create("meta")
        else:
            with ended_by(ending):
                create(device)
        assert_in_step(peers)
    with make_group(peers, device) as group:
        assert_trains_alike(group, make_layer(group, rebalance=OPTIONS))


@pytest.mark.parametrize("ending", ["timeout", "ctrl_c"])
def test_creation_ends_without_a_peer_that_was_refused(on_ranks, device, ending):
    on_ranks(3, creating, device, ending)


def test_only_a_shortened_timeout_hurries_ranks_that_load():
    limits = [Deadline(seconds).for_start() for seconds in (2, 0, 100, 600, 7200)]
    assert limits == [2, 1800, 1800, 1800, 7200]


def stalling(peers, device, call, ending):
    with make_group(peers, device) as group:
        layer = make_layer(group, rebalance=OPTIONS)
        loss = layer(inputs_of(group, 0)).sum()
        calls = {
            "sum": loss.backward,
            "commit": lambda: epflow.commit_rebalancing(layer),
            "reset": group.reset,
            "rejoin": lambda: group.rejoin(peers),
        }
        if group.rank != 1:
            with ended_by(ending, group):
                calls[call]()
        elif call == "sum":
            # These take the place of the sums.
            for parameter in layer.experts.parameters():
                hooks = parameter._backward_hooks
                hooks.update(dict.fromkeys(hooks, lambda gradient: 1 / 0))
            with pytest.raises(ZeroDivisionError):
                loss.backward()
        assert_in_step(peers)
        calls["rejoin" if call == "rejoin" else "reset"]()
        assert_trains_alike(group, make_layer(group, rebalance=OPTIONS))


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("call", ["sum", "commit", "reset", "rejoin"])
def test_a_wait_for_a_stalled_peer_ends(on_ranks, device, call, ending):
    if (device.type, call, ending) == ("cuda", "sum", "ctrl_c"):
        pytest.skip("torch runs a CUDA backward pass on a thread that takes no signals")
    on_ranks(2, stalling, device, call, ending)


def stalling_alone(peers, device, ending):
    with Rebalancer(peers, experts=EXPERTS, device=device) as rebalancer:
        tensors = [[torch.ones(rebalancer.local_slots, 4, device=device)]]
        for call in (rebalancer.sum_replicas, rebalancer.commit, lambda _: rebalancer.reset()):
            if peers.rank() != 1:
                with ended_by(ending, rebalancer):
                    call(tensors)
            assert_in_step(peers)
            rebalancer.reset()
        rebalancer.sum_replicas(tensors)
        own = rebalancer.plan()[0].narrow(0, rebalancer.first_slot, rebalancer.local_slots)
        assert tensors[0][0][:, 0].tolist() == [1 + (expert in (0, 1)) for expert in own.tolist()]
    with Balancer(EXPERTS, device=device) as balancer:
        if peers.rank() != 1 and ending != "abort":
            with ended_by(ending):
                balancer.loads(peers, summed=True, timeout=SHORT if ending == "timeout" else None)
        assert_in_step(peers)
        assert balancer.loads(peers, summed=True).window.shape == (1, EXPERTS)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_waits_of_a_rebalancer_without_layers_end(on_ranks, device, ending):
    on_ranks(2, stalling_alone, device, ending)


def failing_in_backward(peers, device, peers_delay):
    def fail_once(gradient):
        hook.remove()
        if peers.rank() == 1:
            raise ZeroDivisionError
        time.sleep(peers_delay)

    with make_group(peers, device) as group:
        layer = make_layer(group, rebalance=OPTIONS)
        hook = layer.experts.down_proj.register_hook(fail_once)
        loss = layer(inputs_of(group, 0)).sum()
        assert_in_step(peers)
        group.set_timeout(2)
        with pytest.raises(ZeroDivisionError if group.rank == 1 else errors.Error):
            loss.backward()
        group.reset()
        group.set_timeout(60)
        assert_in_step(peers)
        assert_trains_alike(group, layer)


@pytest.mark.parametrize("peers_delay", [0, 1.2])
def test_each_rank_resets_as_soon_as_it_gets_an_error(on_ranks, device, peers_delay):
    on_ranks(3, failing_in_backward, device, peers_delay)


def resetting_against_a_sum(peers):
    with Rebalancer(peers, experts=EXPERTS) as rebalancer:
        if peers.rank() == 0:
            with pytest.raises(errors.MismatchError, match="sum replicas: rank 1 came to reset"):
                rebalancer.sum_replicas([[torch.ones(rebalancer.local_slots, 4)]])
        rebalancer.reset()


def test_a_reset_fails_a_peers_other_call_and_waits_for_it(on_ranks):
    on_ranks(2, resetting_against_a_sum)


def reaching_the_layer(peers, device):
    with make_group(peers, device) as group, torch.no_grad():
        layer, x = make_layer(group, rebalance=OPTIONS, low_latency=True), inputs_of(group, 0)
        wanted = layer(x)
        for ending in ("timeout", "abort"):
            assert_in_step(peers)
            if group.rank == 0:
                with ended_by(ending, group):
                    layer(x)
                    group.synchronize()
                with pytest.raises(ENDINGS[ending]):
                    group.check()
                assert group.waiting_times()[1] > 0.1
                assert ending != "timeout" or group.silent_ranks() == [1]
            assert_in_step(peers)
            resets = layer.group._resets
            group.reset()
            assert layer.group._resets == resets + 1
            torch.testing.assert_close(layer(x), wanted, **CLOSE)


def test_calls_on_a_group_reach_its_rebalanced_layers(on_ranks, device):
    on_ranks(2, reaching_the_layer, device)


def waiting_for_work(peers):
    assert _gather_by_collective(peers, bytes([peers.rank()])) == b"\0\1"
    total = torch.ones(1)
    if peers.rank() == 1:
        time.sleep(SHORT + MARGIN)
    work = dist.all_reduce(total, group=peers, async_op=True)
    if peers.rank() == 0:
        with pytest.raises(errors.TimeoutError, match=r"could not add: .* 0\.2 seconds"):
            wait(work, 0.2, "add")
        with ended_by("ctrl_c"):
            wait(work, 60, "add")
    wait(work, 60, "add")
    assert total.item() == 2


def test_a_wait_for_torchs_collective_ends(on_ranks):
    on_ranks(2, waiting_for_work)


def _serve_store(connection):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    connection.send(store.port)
    connection.recv()


def test_a_tcp_store_keeps_no_data_and_may_stop():
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve_store, args=(theirs,))
    server.start()
    try:
        port = ours.recv()
        stores = [dist.TCPStore("127.0.0.1", port) for _ in range(2)]
        gathers = [StoreAllGather(store, rank, 2, False) for rank, store in enumerate(stores)]
        keys = stores[0].num_keys()
        peer = threading.Thread(target=lambda: [gathers[1](b"b") for _ in range(20)])
        peer.start()
        assert {gathers[0](b"a") for _ in range(20)} == {b"ab"}
        peer.join()
        assert stores[1].num_keys() == keys + 2
        os.kill(server.pid, signal.SIGSTOP)
        time.sleep(0.2)
        with pytest.raises(errors.TimeoutError, match="store stayed silent"):
            gathers[0].for_call("gather", Deadline(SHORT), Deadline.for_step)(b"a")
    finally:
        server.kill()
        server.join()
    with pytest.raises(errors.Error, match="store failed"):
        gathers[1](b"b")


def forking(peers, device):
    group = make_group(peers, device, arena_bytes=1 << 16)
    layer, balancer = make_layer(group, rebalance=OPTIONS).eval(), Balancer(EXPERTS, device=device)
    with torch.no_grad():
        wanted = layer(x := inputs_of(group, 0))
    assert epflow.rebalancer_of(layer).state().running
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            for each in (epflow.rebalancer_of(layer), balancer):
                each._finalizer()  # as the collector does
            group.close()
            if device.type == "cpu":  # torch itself cannot free a CUDA tensor here
                del layer, balancer, group, each
                gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with torch.no_grad():
        torch.testing.assert_close(layer(x), wanted, **CLOSE)
    group.synchronize()
    epflow.rebalancer_of(layer).close()
    group.close()


def test_a_forked_child_frees_what_it_inherits(on_ranks, device):
    on_ranks(2, forking, device)
