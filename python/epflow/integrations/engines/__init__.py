"""The plug-ins for vLLM and SGLang, which find them through the package's entry points.

Every process of an engine calls these, also where epflow is merely installed. So they import
nothing until their setting is on.
"""

import os

_OFF = ("", "0")


def load_into_vllm() -> None:
    if os.environ.get("EPFLOW_VLLM", "").strip() not in _OFF:
        from .vllm_plugin import PLUGIN

        PLUGIN.load()


def load_into_sglang() -> None:
    if os.environ.get("EPFLOW_SGLANG", "").strip() not in _OFF:
        from .sglang_plugin import PLUGIN

        PLUGIN.load()
