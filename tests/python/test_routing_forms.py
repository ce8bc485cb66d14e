"""Dense maps as routings, and the receipt's fields as properties."""

import pytest
import torch

from epflow import errors
from epflow._outputs import RECEIPT_FIELDS
from exchange_cases import (
    EXPERTS,
    TOPK,
    Batch,
    assert_close,
    batch_of,
    make_group,
    round_trip,
    run_experts,
)
from test_errors import assert_usable

IDENTITY = 2
COLUMNS = EXPERTS + IDENTITY


def dense_batch(rank, device, columns=COLUMNS):
    """Experts that were not chosen have weights too."""
    x, ids, _ = batch_of(rank, device, choices=columns)
    chosen = (ids[..., None] == torch.arange(columns, device=device)).any(1)
    return Batch(x, chosen, x[:, :columns].sigmoid())


def dense_step(peers, device, form, options):
    torch.compiler.reset()
    with make_group(peers, device, identity_experts=IDENTITY) as group:

        def step(x, chosen, weights):
            if form == "prepared":
                rows, handle = group.dispatch(x, handle=group.prepare(chosen, weights, **options))
            else:
                rows, handle = group.dispatch(
                    x, chosen, weights, receipt=["row_weights"], **options
                )
            results = run_experts(group, rows, handle)
            if form == "row_weights":
                results = results * handle.row_weights[:, None]
            return group.combine(results, handle, identity=x, weighted=form != "row_weights")

        if form == "compiled":
            step = torch.compile(step, fullgraph=True, backend="aot_eager")
        x, chosen, weights = dense_batch(group.rank, device)
        factors = torch.tensor([*range(1, EXPERTS + 1), *[1] * IDENTITY], device=device)
        leaves = (x.requires_grad_(), weights.requires_grad_())
        expected = x * (weights * chosen * factors).sum(1, keepdim=True)
        with torch.no_grad():
            assert_close(step(x, chosen, weights), expected)
        result = step(x, chosen, weights)
        assert_close(result, expected)
        grads = [torch.autograd.grad(y, leaves, x.detach()) for y in (result, expected)]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
        group.synchronize()


@pytest.mark.parametrize("options", [{}, {"low_latency": True}], ids=["throughput", "latency"])
@pytest.mark.parametrize("form", ["plain", "prepared", "row_weights", "compiled"])
def test_a_dense_map_routes_and_its_weights_learn(on_ranks, device, form, options):
    on_ranks(2, dense_step, device, form, options)


def test_a_map_is_the_list_of_its_ids_in_order(device):
    with make_group(None, device) as group:
        x, chosen, _ = dense_batch(0, device, EXPERTS)
        ids = torch.arange(EXPERTS, device=device).where(chosen, EXPERTS).sort().values[:, :TOPK]
        ids = ids.where(ids < EXPERTS, -1)
        assert group.measure(chosen) == group.measure(ids)
        (rows, handle), (listed_rows, listed) = (
            group.dispatch(x, each, layout="by_token", receipt=["row_ids", "row_weights"])
            for each in (chosen, ids)
        )
        assert torch.equal(rows, listed_rows)
        torch.testing.assert_close(handle.receipt, listed.receipt, rtol=0, atol=0)


def test_choices_beyond_topk_are_dropped_and_reported(device):
    with make_group(None, device) as group:
        x, chosen, weights = dense_batch(0, device, EXPERTS)
        kept = torch.arange(EXPERTS, device=device) < TOPK
        with pytest.warns(RuntimeWarning, match="more experts set"):
            result = round_trip(group, (x, torch.ones_like(chosen), weights.requires_grad_()))
            round_trip(group, batch_of(0, device))
        result.sum().backward()
        assert torch.equal(weights.grad != 0, kept.expand_as(weights))
        with pytest.raises(errors.ExpertIdError):
            group.synchronize()


def bad_maps(peers, device):
    with make_group(peers, device) as group:
        x, chosen, weights = good = dense_batch(0, device, EXPERTS)
        for bad, error, message in [
            ((x, chosen[:, 1:], weights), ValueError, "map of 9 columns; it must have 10"),
            ((x, chosen, weights[:, :TOPK]), ValueError, r"it must be the map's, \[17, 10\]"),
            ((x, chosen, 1.0), TypeError, "weights is of type float"),
            ((x, chosen[:, :TOPK].byte()), TypeError, "ids has dtype torch.uint8"),
        ]:
            with pytest.raises(errors.PeerError if group.rank else error) as caught:
                group.dispatch(*(good if group.rank else bad))
            assert group.rank or caught.match(message)
            assert_usable(group)


def test_a_bad_map_is_named_and_its_peers_hear_of_it(on_ranks, device):
    on_ranks(2, bad_maps, device)


def test_each_field_of_the_receipt_is_a_property(device):
    with make_group(None, device) as group:
        ids = batch_of(0, device).ids
        whole = group.prepare(ids, layout="by_token", receipt=RECEIPT_FIELDS)
        for name, field in whole.receipt.items():
            assert getattr(whole, name) is field
        bare = group.prepare(ids)
        for name in RECEIPT_FIELDS:
            with pytest.raises(errors.ArgumentError, match=rf"pass receipt=\['{name}'\]"):
                getattr(bare, name)
