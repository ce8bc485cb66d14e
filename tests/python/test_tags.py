"""Tags keep ranks from pairing the calls of different layers."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.sym_node import DynamicInt

from epflow import errors
from exchange_cases import (
    assert_close,
    batch_of,
    expected_output,
    make_group,
    round_trip,
    run_experts,
)

REGIMES = pytest.mark.parametrize(
    "options", [{}, {"capacity": 200}, {"low_latency": True}], ids=["exact", "fixed", "latency"]
)


def expect_mismatch(group, call):
    with pytest.raises(errors.MismatchError, match=r"tag.*different layers"):
        call()
        group.synchronize()
    group.reset()


def tags_differ(peers, device, options):
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device)
        odd = group.rank << 62
        expect_mismatch(group, lambda: group.dispatch(*mine, tag=odd, **options))
        expect_mismatch(group, lambda: group.prepare(mine.ids, tag=odd, **options))
        expect_mismatch(group, lambda: group.measure(mine.ids, tag=odd))

        def follow(call):
            """Each rank goes on with another layer's step."""
            x = mine.x.clone().requires_grad_()
            layers = []
            for tag in (1, 2):
                rows, handle = group.dispatch(
                    x, *mine[1:], tag=tag, receipt=["row_weights"], **options
                )
                layers.append((rows, handle, group.combine(rows, handle)))
            expect_mismatch(group, lambda: call(*layers[group.rank]))

        follow(lambda rows, handle, y: group.dispatch(mine.x, handle=handle))
        follow(lambda rows, handle, y: group.combine(rows, handle))
        follow(lambda rows, handle, y: group.return_weights(handle.receipt["row_weights"], handle))
        follow(lambda rows, handle, y: rows.sum().backward())
        follow(lambda rows, handle, y: y.sum().backward())
        assert_close(round_trip(group, mine, tag=2**63 - 1, **options), expected_output(mine))
        group.synchronize()


@REGIMES
def test_every_call_compares_the_tag(on_ranks, device, options):
    on_ranks(2, tags_differ, device, options)


def tag_is_refused(peers, device, options):
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device)
        for tag, error in [(-1, ValueError), (2**63, ValueError), ("a", TypeError)]:
            with pytest.raises(errors.PeerError if group.rank else error) as caught:
                group.dispatch(*mine, tag=7 if group.rank else tag, record=True, **options)
                group.synchronize()
            assert group.rank or caught.match(f"tag is {tag!r}")
        _, handle = group.dispatch(*mine, tag=7, **options)
        assert group.dispatch(mine.x, handle=handle, tag=7)[1].tag == 7
        with pytest.raises(ValueError, match="tag is 8, but the handle's is 7"):
            group.dispatch(mine.x, handle=handle, tag=8)
        assert_close(round_trip(group, mine, **options), expected_output(mine))


@REGIMES
def test_a_refusal_reaches_peers_whatever_their_tag(on_ranks, device, options):
    on_ranks(2, tag_is_refused, device, options)


class Layer(torch.nn.Module):
    def __init__(self, group, tag, options):
        super().__init__()
        self.group, self.tag, self.options = group, DynamicInt(tag), options

    def forward(self, x, ids, weights):
        rows, handle = self.group.dispatch(x, ids, weights, tag=self.tag, **self.options)
        return self.group.combine(run_experts(self.group, rows, handle), handle)


def compiled_layers(peers, device, backend, options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    with make_group(peers, device) as group:
        layers = [copy.deepcopy(Layer(group, tag, options)) for tag in (*range(59), 2**62)]
        mine = batch_of(2 * group.rank, device)
        assert_close(layers[3](*mine), expected_output(mine))
        x = mine.x.clone().requires_grad_()
        for layer in layers:
            layer.compile(fullgraph=True, backend=counter)
            y = layer(x, *mine[1:])
            assert_close(y, expected_output(mine))
            y.sum().backward()
        assert counter.frame_count == 1
        outputs = [layer(x, *mine[1:]) for layer in layers[:2]]
        expect_mismatch(group, lambda: outputs[group.rank].sum().backward())
        expect_mismatch(group, lambda: layers[group.rank](x, *mine[1:]))


@pytest.mark.parametrize(
    ("backend", "options"), [("aot_eager", {}), ("inductor", {"low_latency": True})]
)
def test_layers_that_differ_in_their_tag_share_one_graph(on_ranks, device, backend, options):
    on_ranks(2, compiled_layers, device, backend, options)


@torch.no_grad()
def captured_layers(peers, device):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layers = [Layer(group, tag, {"low_latency": True}) for tag in range(2)]
        mine = batch_of(2 * group.rank, device)
        for layer in layers:
            layer.compile(fullgraph=True, mode="reduce-overhead")
        for layer in layers * 4:
            assert_close(layer(*mine), expected_output(mine))
        expect_mismatch(group, lambda: layers[group.rank](*mine))
        torch.compiler.reset()


def test_inductors_cuda_graphs_keep_each_layers_tag(on_ranks, cuda):
    on_ranks(2, captured_layers, cuda)
