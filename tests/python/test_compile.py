"""torch.compile, streams and CUDA graphs."""

import itertools
import traceback

import pytest
import torch

import epflow
from epflow import errors
from exchange_cases import (
    Batch,
    assert_close,
    batch_of,
    expected_output,
    make_group,
    round_trip,
    run_experts,
)
from test_layer import check_against_plain, make_layer


def compiled_training(peers, device, backend, options):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layer = make_layer(group, **options)
        compiled = torch.compile(layer, fullgraph=True, backend=backend)
        # Token counts change, so sizes turn symbolic; one rank has none.
        for seed in (0, 2) if backend == "inductor" else (0, 2, 3):
            check_against_plain(layer, compiled, seed=seed)


@pytest.mark.parametrize(
    "options", [{}, {"capacity": 200}, {"low_latency": True}], ids=["exact", "fixed", "latency"]
)
def test_a_layer_trains_as_one_graph(on_ranks, device, options):
    on_ranks(2, compiled_training, device, "aot_eager", options)


def test_a_layer_trains_under_inductor(on_ranks, device):
    on_ranks(2, compiled_training, device, "inductor", {})


def inference(peers, device):
    torch.compiler.reset()
    with make_group(peers, device) as group:

        def step(x, logits, uses_both):
            weights, ids = epflow.gate(logits, 2, renormalize=True)
            codes, handle = group.dispatch(x, ids, weights, low_latency=True, quantize="fp8")
            rows, _ = group.dispatch(x, handle=handle)
            first = group.combine(codes.float() * handle.scales, handle)
            second = group.combine(rows, handle)
            return (first + second) / 2 if uses_both else first

        # Rank 0 has no use for two of its calls, and rank 1 would save memory by swapping two.
        x = batch_of(0, device).x[:, :128]
        result = torch.compile(step, fullgraph=True)(x, x[:, :10], group.rank > 0)
        torch.testing.assert_close(result, x, rtol=0.07, atol=1e-3)
        group.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.compile(step, fullgraph=True)(x, x[:, :10], group.rank > 0)
        calls = [event.name[8:] for event in profile.events() if event.name.startswith("epflow::")]
        return [name for name, _ in itertools.groupby(calls)]


def test_inductor_neither_drops_nor_reorders_calls(on_ranks, device):
    assert on_ranks(2, inference, device) == [["gate", "dispatch", "combine"]] * 2


def one_rank_fails_to_compile(peers, device, fullgraph, options):
    with make_group(peers, device) as group:
        mine = batch_of(2 * group.rank, device)

        def step(x, ids, weights, fault):
            rows, handle = group.dispatch(
                x[0] if fault == "x" else x[1:] if fault == "tokens" else x,
                ids.repeat(1, 2) if fault == "ids" else ids,
                weights,
                receipt=["nothing"] if fault == "receipt" and fullgraph else [],
                **options,
            )
            results = run_experts(group, rows, handle)
            return group.combine(results[None] if fault == "rows" else results, handle)

        faults = {
            "x": "x has shape",
            "tokens": "x has shape",
            "ids": "ids has 6",
            "rows": "rows has",
        }
        for fault, message in {**faults, **({"receipt": "nothing"} if fullgraph else {})}.items():
            torch.compiler.reset()
            compiled = torch.compile(step, fullgraph=fullgraph, backend="aot_eager")
            if group.rank == 0:
                with pytest.raises(RuntimeError) as caught:
                    compiled(*mine, fault)
                # Older releases of torch leave out the message of an error that ends a trace.
                told = "".join(traceback.format_exception(caught.value))
                assert message in told or (torch.__version__ < "2.14" and "ArgumentError" in told)
            else:
                with pytest.raises(errors.PeerError):
                    # On CUDA, a dispatch's failure would otherwise show only after the combine.
                    rows, handle = group.dispatch(*mine, **options)
                    group.synchronize()
                    group.combine(rows, handle)
                    group.synchronize()
            assert_close(compiled(*mine, None), expected_output(mine))
            group.synchronize()


@pytest.mark.parametrize("fullgraph", [True, False], ids=["fullgraph", "breaks"])
@pytest.mark.parametrize(
    "options", [{}, {"capacity": 200}, {"low_latency": True}], ids=["exact", "fixed", "latency"]
)
def test_peers_hear_of_a_bad_argument_in_compiled_code(on_ranks, device, fullgraph, options):
    on_ranks(2, one_rank_fails_to_compile, device, fullgraph, options)


def one_layer_gets_a_bad_shape(peers, device, rebalance):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layer = make_layer(group, rebalance=rebalance)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        x = batch_of(0, device).x
        for _ in range(2):
            with pytest.raises(errors.PeerError if group.rank else RuntimeError):
                compiled(x if group.rank else x[:, 1:])
            assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("rebalance", [False, True], ids=["plain", "rebalanced"])
def test_peers_hear_of_a_bad_shape_in_a_compiled_layer(on_ranks, device, rebalance):
    on_ranks(2, one_layer_gets_a_bad_shape, device, rebalance)


def refusal_is_caught(peers, device):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        mine = batch_of(0, device)

        @torch.compile(fullgraph=True)
        def try_bad_shape(x):
            try:
                return group.dispatch(x[0], mine.ids)[0]
            except errors.ArgumentError:
                return x + 1

        for _ in range(2):
            if group.rank == 0:
                assert torch.equal(try_bad_shape(mine.x), mine.x + 1)
            else:
                with pytest.raises(errors.PeerError):
                    group.dispatch(*mine)
            assert_close(round_trip(group, mine), expected_output(mine))


def test_a_graph_that_catches_the_error_refuses_at_every_run(on_ranks, device):
    on_ranks(2, refusal_is_caught, device)


def test_calls_run_on_the_current_stream(cuda):
    with make_group(None, cuda) as group:
        batch = batch_of(0, cuda)
        expected_ids = batch.x.topk(2).indices
        round_trip(group, batch, low_latency=True)
        late = torch.zeros_like(batch.x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            late.copy_(batch.x)
            ids = epflow.gate(late, 2)[1]
            results = [
                round_trip(group, batch._replace(x=late), **options)
                for options in ({"low_latency": True}, {"capacity": 99}, {})
            ]
            group.synchronize()
        assert torch.equal(ids, expected_ids)
        for result in results:
            assert_close(result, expected_output(batch))


def replayed(peers, device, options):
    with make_group(peers, device, arena_bytes=1 << 20) as group:
        graphs = []
        for tokens in (1, 2 + group.rank):
            batch = Batch(*(each[:tokens].clone() for each in batch_of(0, device)))
            round_trip(group, batch, **options)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = round_trip(group, batch, **options)
            graphs.append((graph, batch, result))
        for step, which in enumerate([1, 0, 0, 1]):
            graph, batch, result = graphs[which]
            for static, fresh in zip(batch, batch_of(2, device), strict=True):
                static.copy_(fresh[step:][: len(static)])
            graph.replay()
            assert_close(result, expected_output(batch))
            assert torch.equal(round_trip(group, batch, **options), result)
        group.synchronize()


@pytest.mark.parametrize(
    "options", [{"capacity": 99}, {"low_latency": True}], ids=["fixed", "latency"]
)
def test_cuda_graphs_replay_among_eager_calls(on_ranks, cuda, options):
    on_ranks(2, replayed, cuda, options)


@torch.no_grad()
def test_inductor_captures_a_layer_in_a_cuda_graph(cuda):
    torch.compiler.reset()
    with make_group(None, cuda, dtype=torch.bfloat16) as group:
        layer = make_layer(group, low_latency=True)
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        x = batch_of(0, cuda, torch.bfloat16).x
        for _ in range(4):
            assert_close(compiled(x.normal_()), layer(x))
        torch.compiler.reset()


@torch.no_grad()
def test_a_whole_layer_in_a_cuda_graph(cuda):
    with make_group(None, cuda, dtype=torch.bfloat16) as group:
        layer = make_layer(group, low_latency=True)
        x = batch_of(0, cuda, torch.bfloat16).x
        layer(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = layer(x)
            with pytest.raises(ValueError, match="graph capture"):
                group.measure(torch.zeros(1, 1, dtype=torch.int32, device=cuda))
        x.normal_()
        graph.replay()
        assert torch.equal(result, layer(x))


def test_inductor_gives_each_row_its_experts_bias(device):
    torch.compiler.reset()
    rows, weight = torch.randn(20, 8, device=device), torch.randn(3, 8, 8, device=device)
    offsets = torch.tensor([0, 4, 4, 20], dtype=torch.int32, device=device)
    arguments = (rows, weight, offsets, torch.randn(3, 8, device=device))
    found = torch.compile(epflow.grouped_linear, fullgraph=True)(*arguments)
    torch.testing.assert_close(found, epflow.grouped_linear(*arguments))
