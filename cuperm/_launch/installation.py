"""What is wrong with CuPy's installation, in a sentence with its remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


def cupy_builds() -> dict[str, str]:
    """Each one's name and version."""
    from importlib import metadata  # slow to import

    names = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
    return {name: each.version for name in names for each in metadata.distributions(name=name)}


def fault() -> str | None:
    if len(builds := cupy_builds()) > 1:
        return f"{' and '.join(builds)} break each other; uninstall them all and install one"
    try:
        from cupy.cuda import nvrtc
    except Exception as error:
        return f"CuPy does not import ({headline(error)}); install cupy-cuda12x"
    try:
        nvrtc.getVersion()
    except Exception:  # CuPy's loader has no one type for this
        package = "nvidia-cuda-nvrtc" + "-cu12" * ("cupy-cuda13x" not in builds)
        return f"NVRTC, which compiles the kernels, does not load; install {package}"
    return None


@contextmanager
def explained() -> Iterator[None]:
    """Puts that sentence in front of an error from CuPy."""
    try:
        yield
    except Exception as error:
        if found := fault():
            raise RuntimeError(f"cuperm cannot run a kernel: {found}") from error
        raise


def headline(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0].strip().rstrip(".")[:100] if lines else type(error).__name__
