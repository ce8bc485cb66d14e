"""What rebalanced layers count as load, and the plan that they start from."""

import numpy as np
import pytest
import torch

import epflow
from epflow.balance.first_plan import read_first_plan
from epflow.balance.formats.plans import WRITERS
from epflow.balance.layers import live_layers
from exchange_cases import EXPERTS, TOPK, make_group
from test_huggingface import CLOSE
from test_layer import make_layer
from test_rebalance import inputs_of


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("learns", [False, True], ids=["infers", "learns"])
def test_padding_is_routed_but_not_counted(device, learns, compiles):
    with make_group(None, device) as group, torch.set_grad_enabled(learns):
        layer = make_layer(group, rebalance={"spare_slots": 3}).train(learns)
        (live,) = live_layers(layer)
        torch.compiler.reset()
        compiled = torch.compile(live.route, fullgraph=True, backend="aot_eager")
        route = compiled if compiles else live.route
        ids = torch.rand(174, EXPERTS).topk(TOPK).indices.to(device)
        counted = (torch.randperm(174) < 104).to(device)
        slots, _ = route(ids, 0, counted)
        live.rebalancer.end_step(None)
        group.synchronize()
        assert torch.equal(live.rebalancer.plan()[0][slots.cpu()], ids.cpu())
        wanted = ids[counted].flatten().bincount(minlength=EXPERTS)
        assert live.rebalancer.loads().window[0].tolist() == wanted.tolist()
        with pytest.raises(ValueError, match=r"counted is torch.bool \[3\]; .* \[174\]"):
            live.route(ids, 0, counted[:3])
        live.rebalancer.close()


def write_plan(path, kind, rows, ranks=2, first_layer=0):
    table = np.array([rows[0]] * first_layer + rows)
    path.write_text(WRITERS[kind](table, np.arange(first_layer, len(table)), ranks))
    return path


ROW = [9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 9, 4]


def starting_from(peers, device, path):
    with make_group(peers, device) as group:
        layer = make_layer(group, rebalance={"plan": path})
        assert epflow.rebalancer_of(layer).plan().tolist() == [[*ROW[:6], -1, *ROW[6:], -1]]
        x = inputs_of(group, 0)
        torch.testing.assert_close(layer(x), make_layer(group)(x), **CLOSE)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_layer_starts_from_a_plan_file(on_ranks, device, tmp_path, kind):
    path = write_plan(tmp_path / "plan", kind, [ROW])
    on_ranks(2, starting_from, device, str(path) if kind == "sglang" else path)


def test_a_file_may_number_its_layers_after_dense_ones(tmp_path):
    path = write_plan(tmp_path / "plan", "trtllm", [ROW, ROW[::-1]], first_layer=3)
    assert read_first_plan(path, EXPERTS, 2, 2).tolist() == [ROW, ROW[::-1]]


@pytest.mark.parametrize(
    ("kind", "sizes", "complaint"),
    [
        ("sglang", (10, 2, 2), "has 1 layers; .* the 2 MoE layers"),
        ("sglang", (8, 1, 2), "holds expert 9, but the model has 8 experts"),
        ("trtllm", (12, 1, 2), "no slot for expert 10, but the model has 12"),
        ("trtllm", (16, 1, 2), "12 slots a layer; .* its 16 experts"),
        ("sglang", (10, 1, 5), "12 slots a layer; .* its 5 ranks"),
        ("ascend", (10, 1, 3), "has 2 devices, not 3"),
    ],
)
def test_a_file_for_other_sizes_is_refused(tmp_path, kind, sizes, complaint):
    with pytest.raises(ValueError, match=f"plan: .*{complaint}"):
        read_first_plan(write_plan(tmp_path / "plan", kind, [ROW]), *sizes)


def test_spare_slots_must_fit_the_file(tmp_path):
    path = write_plan(tmp_path / "plan", "sglang", [ROW])
    with pytest.raises(ValueError, match=r"plan has 12 slots .* 4 spare_slots make 14"):
        epflow.balance.Rebalancer(experts=EXPERTS, plan=path, spare_slots=4)
