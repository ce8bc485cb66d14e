"""Ranks for an engine on the DeepEP interface. It changes torch for good, so it has its own."""

import os
import sys
import warnings

import pytest

from engine_cases import QUIET, ROOT
from rank_pool import RankPool


def _begin(peers):
    warnings.simplefilter("ignore")
    os.environ.update(QUIET, TORCHDYNAMO_DISABLE="1")
    sys.path.insert(0, str(ROOT / "compat" / "deep_ep"))


def engine_fixtures(ranks, load, cuda_backend="gloo"):
    """Gives two fixtures for a test module, which must name the first `engine_pools`.

    The second gives `run(function, *values)`, which calls `function(process_group, device,
    *values)` on the ranks, after `load(process_group, device)` has run there once.
    """

    @pytest.fixture(scope="module")
    def engine_pools():
        pools = {}
        yield pools
        for pool in pools.values():
            pool.stop()

    @pytest.fixture
    def in_engine(engine_pools, device):
        def run(function, *values):
            # A pool that fails stops its processes, so only one that succeeds is kept.
            pool = engine_pools.pop(device, None)
            if pool is None:
                pool = RankPool("gloo" if device.type == "cpu" else cuda_backend)
                pool.run(ranks, _begin)
                pool.run(ranks, load, device)
            pool.run(ranks, function, device, *values)
            engine_pools[device] = pool

        return run

    return engine_pools, in_engine
