"""The guards around torch's private names."""

import re
import subprocess
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from epflow import _torch_private, errors


def test_a_backward_pass_is_told_from_a_forward_one():
    x, seen = torch.ones(1, requires_grad=True), [_torch_private.is_in_backward()]
    x.register_hook(lambda _: seen.append(_torch_private.is_in_backward()))
    x.sum().backward()
    assert seen == [False, True]


def test_a_reentrant_checkpoint_is_told_from_no_grad():
    seen = []

    def note(x):
        seen.append(_torch_private.is_in_autograd_function())
        return x + 1

    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            note(0)
    checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert seen == [False, False, False, True]


def ignored_by_ddp(peers):
    module = torch.nn.Linear(1, 1)
    for parameter in module.parameters():
        torch.nn.init.constant_(parameter, peers.rank())
    _torch_private.ignore_in_ddp(module, iter(["bias"]))
    DistributedDataParallel(module, process_group=peers)
    return module.weight.item(), module.bias.item()


def test_ddp_leaves_ignored_parameters_alone(on_ranks):
    assert on_ranks(2, ignored_by_ddp) == [(0, 0), (0, 1)]


def test_a_missing_name_is_reported_with_the_version(monkeypatch):
    monkeypatch.delattr(DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model")
    monkeypatch.setattr(_torch_private, "_graph_task_id", None)
    version = re.escape(f"torch {torch.__version__} lacks")
    with pytest.raises(errors.UnavailableError, match=version):
        _torch_private.ignore_in_ddp(torch.nn.Linear(1, 1), [])
    with pytest.raises(errors.UnavailableError, match=version):
        _torch_private.is_in_backward()


WITHOUT_NAMES = """
import torch
from torch._subclasses import FakeTensorMode

del torch._C._dynamo.guards._empty_strided_cpu, torch.library.Library._register_effectful_op
import epflow

group = epflow.Group(experts=2, topk=1, hidden=4)
x, ids = torch.ones(3, 4, requires_grad=True), torch.zeros(3, 1, dtype=torch.int32)
group.combine(*group.dispatch(x, ids)).sum().backward()
print(x.grad.sum().item())
with FakeTensorMode() as mode:
    group.dispatch(mode.from_tensor(x), mode.from_tensor(ids), capacity=3)
"""


def test_without_the_names_eager_calls_work_and_tracing_is_refused():
    run = subprocess.run([sys.executable, "-c", WITHOUT_NAMES], capture_output=True, text=True)
    assert run.stdout == "12.0\n", run.stderr
    assert f"UnavailableError: torch {torch.__version__} lacks" in run.stderr
