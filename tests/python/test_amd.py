"""What the package does for AMD's GPUs, as far as that shows without one."""

import ctypes
import json
import types

import numpy as np
import pytest
import torch

import epflow
from epflow import _hip, _native, errors
from epflow.commands import main
from exchange_cases import HIDDEN, batch_of, make_group

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def test_rows_never_arrive_in_the_other_form_of_fp8(device):
    x, ids, weights = batch_of(0, device)
    with make_group(None, device) as group:
        options = {"low_latency": True, "capacity": 60}
        for rows, quantize, wrong in (
            (x, "fp8", FNUZ),
            (x.to(FN), None, FNUZ),
            (x.to(FNUZ), None, FN),
        ):
            out = torch.empty(60, HIDDEN, dtype=wrong, device=device)
            with pytest.raises(TypeError, match=f"out has dtype {str(wrong)[6:]}, but the rows"):
                group.dispatch(rows, ids, weights, quantize=quantize, out=out, **options)


def test_fnuz_rows_travel_unchanged(device):
    x, ids, weights = batch_of(0, device)
    with make_group(None, device) as group:
        plain, _ = group.dispatch(x, ids, weights)
        rows, _ = group.dispatch(x.to(FNUZ), ids, weights)
    assert rows.dtype == FNUZ
    assert torch.equal(rows.float(), plain.to(FNUZ).float())


def test_the_documented_way_to_fnuz_keeps_every_value():
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[~codes.view(FN).float().isnan()]
    converted = codes.masked_fill(codes == 0x80, 0).view(FNUZ).float() * 2
    assert torch.equal(converted, codes.view(FN).float())


def test_the_other_vendors_tensors_are_refused_by_name():
    class OnOtherGpu:
        def __dlpack__(self):
            capsule = np.zeros((1, 8), np.float32).__dlpack__()
            read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            # DLTensor's device type follows its data pointer.
            ctypes.c_int32.from_address(tensor + 8).value = 2 if _native.uses_hip() else 10
            return capsule

    with pytest.raises(errors.ArgumentError, match="GPU, but epflow was built"):
        _native.feed_forward(OnOtherGpu(), *[None] * 17)


@pytest.mark.parametrize("hip", [False, True])
def test_info_calls_hip_experimental(monkeypatch, capsys, hip):
    monkeypatch.setattr(_native, "uses_hip", lambda: hip)
    assert main(["info", "--json"]) == 0
    state = json.loads(capsys.readouterr().out)["back ends"]["cuda"]
    assert ("experimental: compiled and logic-tested, never run on AMD hardware" in state) == hip


@pytest.mark.parametrize(("target", "fnuz"), [("gfx942:sramecc+:xnack-", True), ("gfx950", False)])
def test_only_gfx942_has_fnuz(monkeypatch, target, fnuz):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    properties = types.SimpleNamespace(gcnArchName=target)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    uncached = _hip.has_fnuz_fp8.__wrapped__
    assert uncached(torch.device("cuda", 0)) == fnuz
    assert not uncached(torch.device("cpu"))


def test_deep_ep_does_not_quantise_where_fp8_is_fnuz(on_ranks):
    on_ranks(1, refuse_fp8)


def refuse_fp8(peers):
    x, ids, _ = batch_of(0, "cpu", torch.bfloat16)
    buffer = epflow.deep_ep.Buffer(peers, low_latency_mode=True, explicitly_destroy=True)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(errors.UnavailableError, match="use_fp8"),
    ):
        patch.setattr("epflow.deep_ep._low_latency.has_fnuz_fp8", lambda device: True)
        buffer.low_latency_dispatch(x, ids, 24, 10)
    buffer.destroy()
