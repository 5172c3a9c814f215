"""What is wrong with CuPy's installation, in a sentence with its remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from cuperm._runtime import libcuda


class InstallationError(RuntimeError):
    pass


def cupy_builds() -> dict[str, str]:
    """The name and version of each installed build of CuPy."""
    from importlib import metadata  # slow to import

    names = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
    return {name: each.version for name in names for each in metadata.distributions(name=name)}


def fault(error: Exception | None = None) -> str | None:
    """The sentence, or None if all is well. `error` is one that CuPy has just raised."""
    if len(builds := cupy_builds()) > 1:
        return f"{' and '.join(builds)} break each other; uninstall them all and install one"
    suffix = "-cu12" * ("cupy-cuda13x" not in builds)
    if error and "CUDA headers" in str(error):
        return f"CuPy finds no CUDA headers; install nvidia-cuda-runtime{suffix}, or set CUDA_PATH"
    if error and (found := _cache_fault(error)):
        return found
    try:
        from cupy.cuda import nvrtc

        import_module("cupy")  # which may be missing though its parts are there
    except Exception as failure:
        return _import_fault(error or failure)
    try:
        compiler = nvrtc.getVersion()
    except Exception:  # CuPy's loader has no one type for this
        package = f"nvidia-cuda-nvrtc{suffix}"
        return f"NVRTC, which compiles the kernels, does not load; install {package}"
    return _driver_fault(compiler)


def _import_fault(error: Exception) -> str:
    if "partially initialized module 'cupy" in str(error):
        return "CuPy's import was cut short, by Ctrl-C or an earlier error; restart Python"
    return _cache_fault(error) or f"CuPy does not import ({headline(error)}); install cupy-cuda12x"


def _cache_fault(error: Exception) -> str | None:
    """CuPy makes its folder of kernels as it is imported, and writes to it at each compilation."""
    if not (isinstance(error, OSError) and isinstance(error.filename, str)):
        return None
    folder = Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))
    if not (folder.is_relative_to(error.filename) or Path(error.filename).is_relative_to(folder)):
        return None
    return (
        f"CuPy cannot keep its kernels in {folder} ({error.strerror}); "
        "set CUPY_CACHE_DIR to a folder that you can write to"
    )


def _driver_fault(compiler: tuple[int, int]) -> str | None:
    if not (driver := libcuda.version()) or driver[0] >= compiler[0]:
        return None
    return (
        f"the NVIDIA driver is for CUDA {driver[0]}.{driver[1]}, and cannot load what NVRTC "
        f"{compiler[0]}.{compiler[1]} compiles; {driver_remedy(compiler[0])}"
    )


def driver_remedy(needed: int) -> str:
    """For a driver that cannot run what was built for this major version of CUDA."""
    if not (driver := libcuda.version()) or not driver[0] == 12 < needed:
        return "update the driver"
    # pip leaves CUDA 13's NVRTC behind when it replaces torch, and CuPy loads the newest it finds.
    return (
        "update the driver, or install builds of torch and CuPy for CUDA 12 and uninstall "
        "nvidia-cuda-nvrtc"
    )


@contextmanager
def explained() -> Iterator[None]:
    """Puts the sentence from `fault` in front of an error from CuPy."""
    try:
        yield
    except Exception as error:
        if found := fault(error):
            raise InstallationError(f"cuperm cannot run a kernel: {found}") from error
        raise


def headline(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0].strip().rstrip(".")[:100] if lines else type(error).__name__
