"""Finds out whether this machine can run kernels, and if not, whether that is a fault."""

import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import cuperm
from cuperm._runtime import installation, libcuda

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY

_NO_DRIVER, _NO_GPU = "no NVIDIA driver is installed", "the NVIDIA driver shows no GPU"
_REMEDIES = {_NO_DRIVER: "install one", _NO_GPU: "check nvidia-smi and CUDA_VISIBLE_DEVICES"}


class UnusableError(Exception):
    """The command cannot do what was asked here. The message is the cause and its remedy."""


@dataclass(frozen=True)
class Machine:
    device: str  # "cuda" or "cpu"
    gpu: str | None = None
    why_no_kernel: str | None = None


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except Exception as error:  # Its loader of NVIDIA's libraries raises several types.
        cause = installation.headline(error)
        raise UnusableError(f"torch does not import ({cause}); reinstall it") from None


def find_machine(requested: str | None) -> Machine:
    """Prefers the GPU. A GPU that is present but does not work is an error."""
    if requested == "cpu":
        return Machine("cpu", why_no_kernel="--device cpu was given")
    if absence := _why_no_gpu():
        if requested == "cuda":
            raise UnusableError(
                f"this needs a CUDA GPU, but {absence}; {_REMEDIES[absence]}, or try the CPU path "
                "with cuperm run --device cpu"
            )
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
    return found | installation.cupy_builds()


def _why_no_gpu() -> str | None:
    try:
        status = libcuda.load().cuInit(0)
    except OSError:
        if Path("/dev/nvidiactl").exists():
            raise UnusableError(
                "an NVIDIA GPU is present, but the driver's library libcuda does not load; "
                "reinstall the driver, or pass --device cpu"
            ) from None
        return _NO_DRIVER
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return _NO_GPU
    if status:
        raise UnusableError(
            f"the NVIDIA driver does not start (CUDA error {status}); see what nvidia-smi says, "
            "or pass --device cpu"
        )
    return None


def _usable_gpu() -> str:
    import torch

    problem: str | None
    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} is a CPU-only build; install a CUDA build"
    elif not torch.cuda.is_available():
        remedy = installation.driver_remedy(int(torch.version.cuda.partition(".")[0]))
        problem = f"its driver cannot run torch's CUDA {torch.version.cuda}; {remedy}"
    elif not (problem := installation.fault()):
        try:
            torch.ones(1, device="cuda").item()
            return torch.cuda.get_device_name()
        except RuntimeError as error:
            problem = f"torch cannot use it ({installation.headline(error)}); "
            problem += "free it, or install a torch that is built for it"
    raise UnusableError(f"a GPU is present, but {problem}, or pass --device cpu")
