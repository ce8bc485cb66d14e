"""compat/deep_ep, installed and removed by pip in a scratch environment that has a DeepEP."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "compat" / "deep_ep"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-input"]
THEIRS = {"deep_ep/__init__.py": "Buffer = 'theirs'", "deep_ep/envs.py": ""}
# It spares each step the import of torch, and has a name and a package that epflow lacks.
OURS = {
    "epflow/__init__.py": "",
    "epflow/deep_ep/__init__.py": "__all__ = ['Buffer', 'Later']; Buffer = Later = 'ours'",
    "epflow/deep_ep/buffers/__init__.py": "",
    "epflow/deep_ep/buffers/elastic.py": "",
}
IS_OURS = """
import importlib.util, deep_ep.buffers.elastic as elastic
from deep_ep import *
assert Buffer == Later == 'ours' and elastic.__name__ == 'epflow.deep_ep.buffers.elastic'
assert importlib.util.find_spec('deep_ep.envs') is None
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Looking pip's module up would break any later import of setuptools in this process.
    if not all(any(distributions(name=name)) for name in ("pip", "setuptools")):
        pytest.skip("needs pip and setuptools")
    folder = shutil.copytree(SOURCE, tmp_path_factory.mktemp("drop_in") / "source")
    write(folder, {"build/lib/deep_ep/__init__.py": "# left by an install of release 0.1.0"})
    build = ["wheel", "--no-index", "--no-build-isolation", "--wheel-dir", folder, folder]
    subprocess.run([*PIP, *build], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("distribution", ["deep_ep", "sgl_deep_ep"])
def test_switching_there_and_back_leaves_deepep_as_it_was(wheel, tmp_path, distribution):
    venv.create(tmp_path, symlinks=True)
    python, site = tmp_path / "bin" / "python", next(tmp_path.glob("lib/*/site-packages"))
    info = f"{distribution}-2.0.dist-info"
    files = {**THEIRS, f"{info}/METADATA": f"Name: {distribution}\nVersion: 2.0\n"}
    record = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    write(site, {**OURS, **files, f"{info}/RECORD": record})
    before = contents(site)

    subprocess.run([*PIP, "--python", python, "install", "--no-index", wheel], check=True)
    assert before.items() < contents(site).items()
    subprocess.run([python, "-IBc", IS_OURS], check=True)

    subprocess.run([*PIP, "--python", python, "uninstall", "-y", "epflow-deep-ep"], check=True)
    assert contents(site) == before
    subprocess.run(
        [python, "-IBc", "import deep_ep; assert deep_ep.Buffer == 'theirs'"], check=True
    )


def test_it_works_from_a_plain_folder(wheel, tmp_path):
    """As after `pip install --target`, where Python reads no .pth file."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    write(tmp_path, OURS)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-Sc", IS_OURS], env=environment, check=True)
