import re

import pytest
import torch

from rank_pool import RankPool


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only this device's tests")


def _device_of(item):
    chosen = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    return chosen or ("cuda" if "cuda" in item.fixturenames else "cpu")


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("--device"):
        items[:] = [item for item in items if _device_of(item) == wanted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an AMD GPU, a test that needs what the back end refuses by name is skipped."""
    try:
        return (yield)
    except Exception as error:
        if torch.version.hip and (lack := re.search("the HIP back end lacks .*", str(error))):
            pytest.skip(lack[0])
        raise


def _require_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def cuda():
    return _require_cuda()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return _require_cuda() if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def pools():
    pools = {"gloo": RankPool(), "nccl": RankPool("cpu:gloo,cuda:nccl")}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def on_ranks(request, pools):
    """`on_ranks(n, function, *values)` calls `function(process_group, *values)` on n ranks."""
    wants_nccl = request.node.get_closest_marker("nccl") and _device_of(request.node) == "cuda"
    return pools["nccl" if wants_nccl else "gloo"].run
