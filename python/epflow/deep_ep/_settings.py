"""The environment variables that stand for the options which DeepEP's calls cannot pass."""

import math
import os
import sys
from typing import NamedTuple

from ..errors import ArgumentError

PREFIX = "EPFLOW_DEEP_EP_"
_TRANSPORTS = ("auto", "peer_memory", "mpi", "nccl", "nccl_gin", "nvshmem")
# vLLM never waits on the host, and captures graphs of up to so many tokens.
_UNEXPANDED_TOKENS = 512
# SGLang decodes with its prefill's M. Expanded rows for that many tokens take about as much memory
# as the low-latency windows do, so there is no reason for a limit.
_EXPANDED_TOKENS = 1 << 20


class Settings(NamedTuple):
    """Each field is the variable of its name, in capitals after `PREFIX`."""

    transport: str
    ranks_per_node: int  # 0: the ranks of a host form a node
    timeout: float  # 0: the buffer's own
    sms: int  # 0: each call's own
    low_latency_tokens: tuple[int, int]  # unexpanded, and expanded
    query_waits: bool


def _text(name: str) -> str:
    return os.environ.get(PREFIX + name, "").strip()


def _refusal(name: str, rule: str) -> ArgumentError:
    return ArgumentError(f"{PREFIX}{name} is {_text(name)!r}; it must be {rule}")


def _integer(name: str, default: int, least: int, most: int = 1 << 20) -> int:
    text = _text(name)
    if not text:
        return default
    if not (text.isdecimal() and least <= int(text) <= most):
        raise _refusal(name, f"an integer from {least} to {most}")
    return int(text)


def _seconds(name: str) -> float:
    if not _text(name):
        return 0.0
    try:
        seconds = float(_text(name))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise _refusal(name, "a positive number of seconds")
    return seconds


def read_settings() -> Settings:
    """An empty variable counts as unset."""
    transport = _text("TRANSPORT") or "auto"
    if transport not in _TRANSPORTS:
        raise _refusal("TRANSPORT", f"one of {', '.join(_TRANSPORTS)}")
    return Settings(
        transport=transport,
        ranks_per_node=_integer("RANKS_PER_NODE", 0, 1),
        timeout=_seconds("TIMEOUT"),
        sms=_integer("SMS", 0, 1),
        low_latency_tokens=(
            _integer("LOW_LATENCY_TOKENS", _UNEXPANDED_TOKENS, 0),
            _integer("LOW_LATENCY_TOKENS", _EXPANDED_TOKENS, 0),
        ),
        # vLLM queries after every step, and ends its run at any change of the result.
        query_waits=bool(_integer("QUERY_WAITS", "vllm" not in sys.modules, 0, 1)),
    )
