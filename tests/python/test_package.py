"""The package as installed, and the `epflow` command."""

import ast
import graphlib
import importlib.resources
import json
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import epflow
from epflow import _native
from epflow.commands import main


def test_importing_and_info_leave_torch_alone():
    code = (
        "import sys, epflow.commands; epflow.commands.main(['info']); "
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"cuda +(available|missing: \w+)", done.stdout)


def imports_by_module(folder, package):
    """Also the imports in functions and under TYPE_CHECKING. A package stands for its __init__."""
    for path in folder.iterdir():
        if (path / "__init__.py").is_file():
            yield from imports_by_module(path, f"{package}.{path.name}")
        elif path.suffix == ".py":
            named = []
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    named += [(source, alias.name) for alias in node.names]
            yield f"{package}.{path.stem}".removesuffix(".__init__"), named


def test_no_modules_import_each_other_in_a_circle():
    imports = dict(imports_by_module(Path(epflow.__file__).parent, "epflow"))
    modules = {*imports, "epflow._native"}
    graph = {
        module: {f"{at}.{name}" if f"{at}.{name}" in modules else at for at, name in named}
        for module, named in imports.items()
    }
    assert "epflow._core" in graph["epflow.group"]
    graphlib.TopologicalSorter(graph).prepare()


def test_info_lists_the_device(device, capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["back ends"][device.type].startswith("available")
    assert re.match("available|missing: .*install MPI", report["transports"]["mpi"])
    lacks_gin = report["transports"]["nccl_gin"] != "available"
    assert ("since nccl_gin is missing" in report["transports"]["auto"]) == lacks_gin
    assert report["packages"]["epflow"] == epflow.__version__
    assert device.type == "cpu" or torch.cuda.get_device_name(0) in report["devices"]["cuda:0"]


def test_the_transport_is_chosen_by_name():
    shape = {"experts": 2, "topk": 1, "hidden": 8, "device": "cpu"}
    with epflow.Group(**shape) as group:
        assert group.transport == "peer_memory"
    with pytest.raises(ValueError, match="transport is 'tcp'"):
        epflow.Group(**shape, transport="tcp")
    with pytest.raises(ValueError, match="cuda back end only"):
        epflow.Group(**shape, transport="nccl")


def test_public_names_resolve():
    assert all(hasattr(epflow, name) for name in epflow.__all__)
    assert set(epflow.__all__) <= set(dir(epflow))
    assert not hasattr(epflow, "nothing")


def test_the_extension_takes_keywords_by_value_and_refuses_unknown_ones():
    with epflow.Group(experts=2, topk=1, hidden=8, device="cpu") as group:
        ids = torch.ones(3, 1, dtype=torch.int64)
        step = (group._native, group.prepare(ids)._shape, None)
        not_interned = "".join(["i", "ds"])
        assert _native.measure(*step, **{not_interned: ids})[0] == 3
        with pytest.raises(TypeError, match="keyword 'idx'"):
            _native.measure(*step, idx=ids)


def test_type_information_ships_and_covers_the_extension():
    files = importlib.resources.files("epflow")
    assert files.joinpath("py.typed").is_file()
    declared = re.findall(r"^def (\w+)", files.joinpath("_native.pyi").read_text(), re.MULTILINE)
    assert set(declared) == {name for name in dir(_native) if not name.startswith("_")}
