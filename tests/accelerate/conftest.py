import pytest
import torch

from cuperm._accelerate import overrides, support


@pytest.fixture
def device(request, monkeypatch):
    """With "simulated", torch's CPU operators are overridden, until the test ends."""
    if request.param != "simulated":
        yield request.param
        return
    request.getfixturevalue("simulated")
    monkeypatch.setattr(support, "DISPATCH_KEY", "CPU")
    monkeypatch.setattr(support, "why_no_gpu", lambda: None)
    monkeypatch.setattr(overrides, "_foreign", set())
    yield "cpu"
    assert not overrides.state.is_on
    if library := overrides._libraries.pop("CPU", None):
        library._destroy()
        # The dispatcher that torch.compile uses would remember those kernels, and crash.
        for name in overrides.OVERRIDES:
            packet, _, overload = name.partition(".")
            getattr(getattr(torch.ops.aten, packet), overload or "default")._dispatch_cache.clear()
