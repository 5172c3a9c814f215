"""Each gets one sentence with its remedy, and exit status 2."""

import sys
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

import cli
from cuperm import Permutation, fuse, take
from cuperm._backends.torch import tensors
from cuperm._commands import memory, run
from cuperm._runtime import installation, libcuda
from tests.helpers import run_python

every_command = pytest.mark.parametrize("command", ["run", "check", "bench"])


def refusal(line):
    result = CliRunner().invoke(cli.main, line, catch_exceptions=False)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def driver_answers(monkeypatch, status, version=99_000):
    def tell(reference):
        reference._obj.value = version

    driver = SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=tell)
    monkeypatch.setattr(libcuda, "load", lambda: driver)


@pytest.fixture
def patch(monkeypatch):
    """On a machine that seems to have a GPU."""
    driver_answers(monkeypatch, 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return monkeypatch


@pytest.mark.parametrize("line", ["run --device cuda", "check --device cuda", "bench"])
def test_no_driver_or_no_gpu(patch, line):
    patch.setattr(libcuda, "load", raising(OSError("libcuda.so.1")))
    assert "install" in refusal(line).partition(";")[2]
    driver_answers(patch, 100)
    assert "CUDA_VISIBLE_DEVICES" in refusal(line)


@every_command
def test_a_driver_that_fails_or_is_old(patch, command):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    assert "update the driver" in refusal(command)
    driver_answers(patch, 803)
    assert "nvidia-smi" in refusal(command)


@every_command
def test_a_cpu_only_torch(patch, command):
    patch.setattr(torch.version, "cuda", None)
    assert "CPU-only build; install a CUDA build" in refusal(command)


@every_command
def test_no_nvrtc_or_no_cupy(patch, command, cupy):
    broken = SimpleNamespace(getVersion=raising(RuntimeError("libnvrtc.so.12\nand much more")))
    patch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nvrtc=broken))
    assert "install nvidia-cuda-nvrtc" in refusal(command)
    patch.setitem(sys.modules, "cupy.cuda", None)
    assert "install cupy-cuda12x" in refusal(command)


@every_command
def test_a_driver_older_than_nvrtc(patch, command, cupy):
    patch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nvrtc=Nvrtc13))
    driver_answers(patch, 0, version=12_040)
    assert "is for CUDA 12.4, and cannot load what NVRTC 13.0 compiles; update" in refusal(command)
    driver_answers(patch, 0, version=13_000)
    assert installation.fault() is None


@pytest.mark.parametrize(("driver", "may_keep_it"), [(11_080, False), (12_040, True)])
def test_a_cuda_12_driver_needs_the_newer_nvrtc_uninstalled(patch, cupy, driver, may_keep_it):
    patch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nvrtc=Nvrtc13))
    driver_answers(patch, 0, version=driver)
    remedy = "for CUDA 12 and uninstall nvidia-cuda-nvrtc,"
    assert (remedy in refusal("run")) == may_keep_it
    patch.setattr(torch.cuda, "is_available", lambda: False)  # torch is for CUDA 13 too
    assert (remedy in refusal("run")) == may_keep_it
    patch.setattr(torch.version, "cuda", "12.8")
    assert "update the driver, or pass" in refusal("run")


class Nvrtc13:
    getVersion = staticmethod(lambda: (13, 0))


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("Failed to find CUDA headers."), "install nvidia-cuda-runtime"),
        (PermissionError(13, "Permission denied", "/cache/tmp1"), "set CUPY_CACHE_DIR"),
    ],
)
def test_a_compilation_that_the_machine_cannot_do(monkeypatch, error, remedy):
    monkeypatch.setenv("CUPY_CACHE_DIR", "/cache")
    monkeypatch.setattr(run, "random_tensor", installation.explained()(raising(error)))
    assert remedy in refusal("run --device cpu")


@every_command
def test_two_cupy_builds(patch, command, tmp_path):
    for name in ("cupy_cuda12x", "cupy_cuda13x"):
        (folder := tmp_path / f"{name}-14.2.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 14.2.0\n")
    patch.syspath_prepend(tmp_path)
    assert "cupy-cuda12x and cupy-cuda13x break each other; uninstall" in refusal(command)


@every_command
def test_a_gpu_that_is_busy(patch, command):
    patch.setattr(installation, "fault", lambda: None)
    patch.setattr(torch, "ones", raising(RuntimeError("CUDA error: device is busy\nSearch for...")))
    assert "(CUDA error: device is busy); free it" in refusal(command)


@pytest.mark.parametrize(
    "options", ["--shape 4000,4000", "--shape 0,9999999", "--shape 4000,4000 --transpose 1,0"]
)
def test_a_shape_larger_than_the_hosts_memory(monkeypatch, tmp_path, options):
    (tmp_path / "memory.max").write_text("100000000\n")
    monkeypatch.setattr(memory, "GROUP", tmp_path)
    assert "0.1 GB of free memory; use a smaller --shape" in refusal(f"run --device cpu {options}")


def test_a_shape_larger_than_the_process_may_have():
    code = """
        import re, resource, click.testing, torch, cli
        used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, used + 10**9))
        result = click.testing.CliRunner().invoke(cli.main, "run --device cpu --shape 12000,12000")
        print(result.exit_code, result.stderr)
    """
    assert run_python(code).startswith("2 Error: shape (12000, 12000) needs about 2.3 GB")


def test_a_shape_larger_than_the_gpus_memory(monkeypatch):
    monkeypatch.setattr(run, "random_tensor", raising(torch.OutOfMemoryError("CUDA out of memory")))
    assert "use a smaller shape" in refusal("run --device cpu")


@pytest.mark.parametrize("error", ["ImportError", "OSError", "ValueError"])
def test_a_torch_that_does_not_import(error, tmp_path):
    (tmp_path / "torch.py").write_text(f"raise {error}('no libcublas')")
    code = f"""
        import sys, click.testing, cli
        sys.path.insert(0, "{tmp_path}")
        result = click.testing.CliRunner().invoke(cli.main, "check")
        print(result.exit_code, result.stderr)
    """
    assert run_python(code) == "2 Error: torch does not import (no libcublas); reinstall it."


def test_the_library_names_the_remedy_too():
    code = """
        import sys
        sys.modules["cupy"] = None
        try:
            import cuperm._runtime.driver
        except RuntimeError as error:
            print(error)
    """
    assert run_python(code).endswith("install cupy-cuda12x")


def test_a_home_that_cannot_be_written_to():
    code = f"""
        import os
        os.environ["HOME"] = "{__file__}/home"
        os.environ.pop("CUPY_CACHE_DIR", None)
        try:
            import cuperm._runtime.driver
        except RuntimeError as error:
            print(error)
    """
    assert "set CUPY_CACHE_DIR to a folder" in run_python(code)


@pytest.mark.parametrize("at", ["cupy._environment", "cupy.cuda.compiler", "cupy.linalg"])
def test_after_ctrl_c_in_cupys_import_it_works_or_says_to_restart(at):
    code = f"""
        import contextlib, sys, cuperm

        class Interrupting:
            def find_spec(self, name, *_):
                if name == "{at}":
                    sys.meta_path.remove(self)
                    raise KeyboardInterrupt

        sys.meta_path.insert(0, Interrupting())
        with contextlib.suppress(KeyboardInterrupt):
            import cuperm._runtime.driver
            sys.exit("not interrupted")
        try:
            import cuperm._runtime.driver
            print("works")
        except RuntimeError as error:
            print(error)
    """
    assert run_python(code).endswith(("works", "restart Python"))


@pytest.mark.gpu
def test_rocm_takes_torchs_own_indexing(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(tensors.library, "device_type", None)  # DLPack has another for ROCm
    monkeypatch.setattr(tensors.library, "device", raising(AssertionError("a kernel ran")))
    x, order = torch.arange(3, device="cuda"), torch.tensor([2, 0, 1], device="cuda")
    for y in (Permutation(order)(x), take(x, order), fuse(lambda x: x.roll(1))(x)):
        assert y.tolist() == [2, 0, 1]
