"""Print the back ends, transports and devices found, and why any is missing."""

import argparse
import importlib.metadata
import json

from .. import __version__, _native
from ..errors import Error

_Report = dict[str, dict[str, str]]
_ON_HIP = "through HIP; experimental: compiled and logic-tested, never run on AMD hardware"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"missing: install it with `pip install {name}`"


def _collect() -> _Report:
    backends = {"cpu": f"available ({_native.cpu_isa()})", "cuda": "available"}
    transports = {"peer_memory": "available, for the ranks of one host"}
    for name, reason in _native.transports():
        transports[name] = "available" if reason is None else f"missing: {reason}"
    transports["auto"] = "between the GPUs of several hosts, " + (
        "nccl_gin if NCCL offers it there, or else nccl (`epflow check --transport nccl_gin` tells)"
        if transports["nccl_gin"] == "available"
        else "nccl, since nccl_gin is missing"
    )
    devices = {"cpu": "this host"}
    try:
        for index, (name, target, sms, size) in enumerate(_native.cuda_devices()):
            devices[f"cuda:{index}"] = f"{name}, {target}, {sms} SMs, {size >> 20} MiB"
    except Error as error:
        backends["cuda"] = f"missing: {error}"
    if _native.uses_hip():
        backends["cuda"] += f" ({_ON_HIP})"
    packages = {name: _package_version(name) for name in ("torch", "transformers")}
    return {
        "packages": {"epflow": __version__, **packages},
        "back ends": backends,
        "transports": transports,
        "devices": devices,
    }


def run(options: argparse.Namespace) -> None:
    report = _collect()
    if options.json:
        print(json.dumps(report))
        return
    for title, entries in report.items():
        print(f"{title}:")
        for name, state in entries.items():
            print(f"  {name:<14}{state}")
