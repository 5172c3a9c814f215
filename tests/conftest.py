import pytest
from hypothesis import HealthCheck, settings

from cuperm._fuse.learned import Learned
from tests.cpu_cuda import HAS_COMPILER, simulating
from tests.cpu_cuda.programs import Programs
from tests.gpus import TINY

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests if there is no GPU"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
            stop("torch sees no CUDA GPU")


@pytest.fixture(scope="session")
def programs(request, tmp_path_factory):
    if not HAS_COMPILER:
        pytest.skip("needs g++ on Linux")
    cache = getattr(request.config, "cache", None)  # which `-p no:cacheprovider` turns off
    return Programs(cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def simulated(programs):
    """CPU arrays run the kernels, on this device."""
    with simulating(programs, TINY) as device:
        yield device


@pytest.fixture
def device(request):
    """What to tell torch, for a parameter of `on_each_path`."""
    if request.param != "simulated":
        return request.param
    request.getfixturevalue("simulated")
    return "cpu"


@pytest.fixture
def plan_for(monkeypatch):
    """Makes the real GPU pass for another."""
    from cuperm._runtime import driver

    return lambda gpu: monkeypatch.setattr(driver.device(0), "gpu", gpu)


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def learnings(monkeypatch):
    """A list that grows whenever a function is learned."""
    made, learn = [], Learned._learn
    monkeypatch.setattr(Learned, "_learn", lambda *how: made.append(None) or learn(*how))
    return made
