"""Adds the .pth file, which pyproject.toml has no way to name."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "epflow_deep_ep.pth"


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        self.copy_file(PTH, os.path.join(self.build_lib, PTH))


# A wheel takes all that lies in the build folder, and release 0.1.0 left deep_ep/ in the usual one.
setup(cmdclass={"build_py": BuildWithPth}, options={"build": {"build_base": "build/forwarder"}})
