"""Whether this machine can run kernels, and if not, whether that is a fault."""

import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

import cuperm
from cuperm._gpu import libcuda

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY


class UnusableError(Exception):
    """The command cannot do what was asked here. The message is the cause and its remedy."""


@dataclass(frozen=True)
class Machine:
    device: str  # "cuda" or "cpu"
    gpu: str | None = None
    why_no_kernel: str | None = None


def find_machine(requested: str | None) -> Machine:
    """The GPU if there is one. One that is there but does not work is never passed over."""
    if requested == "cpu":
        return Machine("cpu", why_no_kernel="--device cpu was given")
    if absence := _why_no_gpu():
        if requested == "cuda":
            raise UnusableError(f"this needs a CUDA GPU, but {absence}")
        return Machine("cpu", why_no_kernel=absence)
    return Machine("cuda", gpu=_usable_gpu())


def versions() -> dict[str, str]:
    import torch

    found = {
        "cuperm": cuperm.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": str(torch.__version__),
    }
    return found | _cupy_builds()


def why_no_compiler() -> str | None:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except Exception as error:  # CuPy's loader has no one type for this
        return f"CuPy or its compiler, NVRTC, does not load ({_headline(error)})"
    return None


def _why_no_gpu() -> str | None:
    try:
        status = libcuda.load().cuInit(0)
    except OSError:
        if Path("/dev/nvidiactl").exists():
            raise UnusableError(
                "an NVIDIA GPU is present, but the driver's library libcuda does not load; "
                "reinstall the driver, or pass --device cpu"
            ) from None
        return "no NVIDIA driver is installed"
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return "the NVIDIA driver shows no GPU"
    if status:
        raise UnusableError(
            f"the NVIDIA driver does not start (CUDA error {status}); see what nvidia-smi says, "
            "or pass --device cpu"
        )
    return None


def _usable_gpu() -> str:
    import torch

    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} is a CPU-only build; install a CUDA build"
    elif not torch.cuda.is_available():
        problem = f"its driver cannot run torch's CUDA {torch.version.cuda}; update the driver"
    elif len(builds := _cupy_builds()) > 1:
        problem = f"{' and '.join(builds)} break each other; uninstall both and install one"
    elif missing := why_no_compiler():
        problem = f"{missing}; install cupy-cuda12x and nvidia-cuda-nvrtc-cu12"
    else:
        return torch.cuda.get_device_name()
    raise UnusableError(f"a GPU is present, but {problem}, or pass --device cpu")


def _cupy_builds() -> dict[str, str]:
    builds = {}
    for name in ("cupy", "cupy-cuda12x", "cupy-cuda13x"):
        for distribution in metadata.distributions(name=name):
            builds[name] = distribution.version
    return builds


def _headline(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).split(": ")[0]
