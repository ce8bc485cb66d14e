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
