"""The plug-ins' settings and guards, on stand-ins that have nothing but the engines' hooks."""

import dataclasses
import enum
import logging
import os
import pkgutil
import subprocess
import sys
import types

import pytest
import torch

from engine_cases import LOADS, declared_entry_points
from epflow import balance, deep_ep, errors
from epflow.integrations import engines

POLICY = "vllm.distributed.eplb.policy"
LOW_LATENCY = "vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll"
ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"
ELASTIC = "sglang.srt.elastic_ep.elastic_ep"
STATS = ["global_expert_load_window", "num_replicas", "num_groups", "num_nodes", "num_gpus"]


@pytest.fixture
def module(monkeypatch, caplog):
    """`module(name, **members)` makes or extends a stand-in, for one test and a fresh plug-in."""
    made = {}

    def module(name, **members):
        if name not in made:
            made[name] = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, made[name])
            if "." in name:
                module(name.rpartition(".")[0], **{name.rpartition(".")[2]: made[name]})
        vars(made[name]).update(members)
        return made[name]

    caplog.set_level(logging.INFO)
    yield module
    for name in [name for name in sys.modules if name.startswith(f"{engines.__name__}.")]:
        del sys.modules[name]
        delattr(engines, name.rpartition(".")[2])


@pytest.fixture
def vllm(module, monkeypatch):
    class Policy:
        def rebalance_experts(self, stats, old_global_expert_indices=None): ...

    monkeypatch.setenv("EPFLOW_VLLM", "planner, hidden_sizes")
    stats = dataclasses.make_dataclass("Stats", STATS)
    module(POLICY, EPLB_POLICIES={"default": Policy}, AbstractEplbPolicy=Policy, EplbStats=stats)
    sizes = types.SimpleNamespace(SUPPORTED_HIDDEN_SIZES=[2048, 4096])
    module(LOW_LATENCY, DeepEPLLPrepareAndFinalize=sizes)
    module("vllm.utils.import_utils", has_deep_ep=lambda: True)
    module("vllm.envs", environment_variables={})
    module("deep_ep", Buffer=deep_ep.Buffer)
    return module("vllm", __version__="0.35.1+cu130")


def vllm_changes(vllm):
    changes = {
        "planner": sys.modules[POLICY].EPLB_POLICIES["default"].__name__ != "Policy",
        "hidden_sizes": 1152
        in getattr(
            sys.modules[LOW_LATENCY].DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", ()
        ),
        "setting": "EPFLOW_VLLM" in vllm.envs.environment_variables,
    }
    return {name for name, changed in changes.items() if changed}


def test_switched_off_they_import_nothing():
    targets = [points["epflow"] for points in declared_entry_points().values()]
    assert [pkgutil.resolve_name(name) for name in targets] == [
        engines.load_into_vllm,
        engines.load_into_sglang,
    ]
    code = (
        f"import pkgutil, sys; [pkgutil.resolve_name(name)() for name in {targets}]; "
        "print(*sys.modules)"
    )
    environment = {**os.environ, "EPFLOW_VLLM": "", "EPFLOW_SGLANG": "0"}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert not {"numpy", "torch", "vllm", "sglang", f"{engines.__name__}.plugin"} & {
        *loaded.split()
    }


def test_vllm_gets_the_planner_and_the_sizes(vllm, caplog):
    engines.load_into_vllm()
    engines.load_into_vllm()
    assert vllm_changes(vllm) == {"planner", "hidden_sizes", "setting"}
    assert caplog.messages == ["epflow's plug-in is on, with planner, hidden_sizes"]
    policies, old = sys.modules[POLICY], torch.arange(20).repeat(3, 1) % 16
    stats = policies.EplbStats(LOADS, 20, 4, 2, 4)
    made = policies.EPLB_POLICIES["default"]().rebalance_experts(stats, old)
    expected = balance.plan(LOADS, 20, 4, groups=4, nodes=2, previous=old)
    assert torch.equal(made, expected.slot_to_expert)


def test_the_setting_chooses_parts(vllm, monkeypatch):
    monkeypatch.setenv("EPFLOW_VLLM", "yes")
    with pytest.raises(errors.ArgumentError, match=r"EPFLOW_VLLM is 'yes'; .* planner, hidden_s"):
        engines.load_into_vllm()
    monkeypatch.setenv("EPFLOW_VLLM", "hidden_sizes")
    engines.load_into_vllm()
    assert vllm_changes(vllm) == {"hidden_sizes", "setting"}


def test_deepeps_own_kernels_keep_their_sizes(vllm, module):
    module("deep_ep", Buffer=type("Buffer", (), {"__module__": "deep_ep.buffer"}))
    engines.load_into_vllm()
    assert vllm_changes(vllm) == {"planner", "setting"}


@pytest.mark.parametrize(
    ("name", "members", "words"),
    [
        ("vllm", {"__version__": "0.9.2"}, "needs release 0.35"),
        ("vllm", {"__version__": "dev"}, "needs release 0.35"),
        (POLICY, {"EplbStats": lambda weight: None}, "EplbStats takes (weight)"),
        (POLICY, {"AbstractEplbPolicy": object}, "rebalance_experts is not there"),
        (LOW_LATENCY, {"DeepEPLLPrepareAndFinalize": object}, "EPFLOW_VLLM=planner goes without"),
    ],
)
def test_another_vllm_is_left_alone(vllm, module, caplog, name, members, words):
    module(name, **members)
    engines.load_into_vllm()
    (record,) = caplog.records
    assert record.levelname == "WARNING" and record.name.startswith("vllm.")
    assert "changes nothing" in record.message and words in record.message
    assert not vllm_changes(vllm)


def test_the_layer_has_hooks_of_its_own(vllm, monkeypatch, caplog):
    monkeypatch.setenv("EPFLOW_VLLM", "1")
    engines.load_into_vllm()
    assert "_get_quant_method is not there" in caplog.text and not vllm_changes(vllm)
    assert "EPFLOW_VLLM=planner,hidden_sizes goes without layer" in caplog.text


def test_a_later_vllm_gets_all_but_the_layer(vllm, module, monkeypatch, caplog):
    monkeypatch.setenv("EPFLOW_VLLM", "1")
    module("vllm", __version__="0.100.0rc1")
    engines.load_into_vllm()
    assert "tried with vllm 0.35, and this is 0.100.0rc1" in caplog.text
    assert "MoE layers only in vllm 0.35" in caplog.text
    assert vllm_changes(vllm) == {"planner", "hidden_sizes", "setting"}


@pytest.fixture
def sglang_hooks(module, monkeypatch):
    def rebalance_experts(
        tokens_per_expert, num_physical_experts, num_local_physical_experts, num_groups, num_nodes,
        algorithm,
    ): ...  # fmt: skip

    monkeypatch.setenv("EPFLOW_SGLANG", "1")
    hooks = []
    names = "deepseek deepseek_hierarchical elasticity_aware_hierarchical novel"
    module("sglang", __version__="1.0.1")
    module(ALGORITHMS, rebalance_experts=rebalance_experts, EplbAlgorithm=enum.Enum("A", names))
    module(
        "sglang.srt.plugins.hook_registry",
        HookRegistry=types.SimpleNamespace(register=lambda *hook: hooks.append(hook)),
        HookType=enum.Enum("HookType", "AROUND"),
    )
    return hooks


def test_sglang_gets_the_planner(sglang_hooks, module, caplog):
    def call(name):
        algorithm = sys.modules[ALGORITHMS].EplbAlgorithm[name]
        return hook(lambda *_: "its own", torch.stack([LOADS, LOADS]), 24, 6, 4, 2, algorithm)

    engines.load_into_sglang()
    ((target, hook, _),) = sglang_hooks
    assert target == f"{ALGORITHMS}.rebalance_experts"
    for name, groups in (("deepseek", 1), ("deepseek_hierarchical", 4)):
        assert all(map(torch.equal, call(name), balance.rebalance_experts(LOADS, 24, groups, 2, 4)))
    assert call("novel") == call("elasticity_aware_hierarchical") == "its own"
    assert "algorithm novel to SGLang" in caplog.text and f"{ELASTIC}:" in caplog.text

    state = types.SimpleNamespace(active_ranks=torch.tensor([1, 0, 1, 1, 0, 0]))
    module(ELASTIC, ElasticEPStateManager=types.SimpleNamespace(instance=lambda: state))
    slot_to_expert, expert_to_slots, replicas = call("elasticity_aware_hierarchical")
    assert not slot_to_expert[:, 6:12].any() and replicas.sum(1).tolist() == [18] * 3
    assert set(expert_to_slots.unique().tolist()) == {-1, *range(6), *range(12, 24)}


@pytest.mark.parametrize(
    ("name", "members", "words"),
    [
        ("sglang", {"__version__": "0.5.9"}, "needs release 1.0"),
        (ALGORITHMS, {"rebalance_experts": lambda weight: None}, "takes (weight)"),
        ("sglang.srt.plugins.hook_registry", {"HookType": None}, "AROUND is not there"),
    ],
)
def test_another_sglang_is_left_alone(sglang_hooks, module, caplog, name, members, words):
    module(name, **members)
    engines.load_into_sglang()
    assert "changes nothing" in caplog.text and words in caplog.text and not sglang_hooks
