"""What the tests of the engines' plug-ins share."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
LOADS = torch.randint(1, 100, (3, 16), generator=torch.Generator().manual_seed(0)) ** 2
# The engines stay on this host, and report nothing.
QUIET = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
}


def needs(engine):
    """It does not import the engine, which changes torch and the environment for good."""
    return pytest.mark.skipif(not importlib.util.find_spec(engine), reason=f"needs {engine}")


def declared_entry_points():
    tomllib = pytest.importorskip("tomllib")
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]


def switch_on(setting, folder):
    """Prepares a process that has not yet imported the engine, as a user's shell would."""
    os.environ.update({**QUIET, setting: "1"})
    sys.path.append(str(ROOT / "compat" / "deep_ep"))
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="epflow"):
        # A build folder has no metadata.
        info = Path(folder, str(os.getpid()), "epflow-0.dist-info")
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: epflow\nVersion: 0\n")
        groups = declared_entry_points().items()
        text = "".join(f"[{group}]\nepflow = {points['epflow']}\n" for group, points in groups)
        (info / "entry_points.txt").write_text(text)
        sys.path.append(str(info.parent))
