"""NVRTC takes every family for every architecture. No GPU is needed."""

import re
from dataclasses import replace
from math import prod

import pytest

from cuperm._commands.cases import DeviceIndexCase, PermutationCase, TransposeCase
from cuperm._commands.check import compile_kernels
from cuperm._commands.check.quick_cases import quick_cases
from cuperm._planning import params
from cuperm._planning.hardware import round_up
from cuperm._planning.tables import TABLE_PADDING
from cuperm._runtime import installation, source
from tests.gpus import H100, T4
from tests.helpers import ROOT


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 100, 120])
def test_kernels_compile(architecture):
    if missing := installation.fault():
        pytest.skip(missing)
    cases = [case for case in quick_cases() if case.itemsize == 2]
    gpu = replace(H100 if architecture >= 90 else T4, generation=architecture // 10)
    families = {kernel.family for case in cases for kernel in case.kernels(gpu)}
    assert len(families) == (26 if architecture >= 90 else 24)
    assert compile_kernels(cases, gpu, architecture) >= 10


def test_narrow_words_stay_out_of_local_memory(monkeypatch):
    """A pack that lands there costs up to nine tenths of a kernel's speed."""
    if missing := installation.fault():
        pytest.skip(missing)
    from cuperm._runtime import driver

    def errors(*arguments, compile_errors=driver.compile_errors):
        """NVRTC 13.2 spills one register of two kernels, which is no pack."""
        log = compile_errors(*arguments)
        frames = re.findall(r"([1-9]\d*) bytes stack frame, (\d+) bytes spill stores", log or "")
        return None if set(frames) == {("8", "4")} else log

    strict = ("-Xptxas=--warn-on-local-memory-usage", "-Xptxas=--warning-as-error", "-Xptxas=-v")
    monkeypatch.setattr(source, "OPTIONS", (*source.OPTIONS, *strict))
    monkeypatch.setattr(driver, "compile_errors", errors)
    cases = [
        *(case for case in quick_cases() if case.itemsize == 1),
        TransposeCase((1000, 514, 64), 1, axes=(0, 2, 1)),  # stored in pairs
        *(
            PermutationCase((200, n), size, function="Permute.forward")
            for n in (70_000, 70_001)
            for size in (1, 2)
        ),
    ]
    assert compile_kernels(cases, H100, 90) >= 10


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 100, 120])
def test_each_block_has_its_registers(architecture, monkeypatch):
    """Or it would not launch. Nor may more than a few values spill."""
    if missing := installation.fault():
        pytest.skip(missing)
    from cupy.cuda import nvrtc

    from cuperm._runtime import driver

    logs, destroy = [], nvrtc.destroyProgram
    monkeypatch.setattr(source, "OPTIONS", (*source.OPTIONS, "-Xptxas=-v"))
    monkeypatch.setattr(params, "NARROW_LIMIT", 0)
    monkeypatch.setattr(
        nvrtc,
        "destroyProgram",
        lambda made: logs.append(nvrtc.getProgramLog(made)) or destroy(made),
    )
    gpu = replace(H100 if architecture >= 90 else T4, generation=architecture // 10)
    many_axes, views = (*[2] * 8, 5000), {"view": "transposed", "index_view": "swap01"}
    cases = [
        *(case for case in quick_cases() if case.itemsize == 4),
        DeviceIndexCase(many_axes, 4, -1, "permute", many_axes, check=True, **views),
    ]
    launches = {}
    for case in cases:
        op = case.op()
        program = case.program(gpu, op)
        for launch in program.launches:
            kernel = source.kernel_for(launch, program, op.applied)
            launches[kernel.family, launch.config.block, kernel.expression[-24:]] = kernel
    for (family, block, _), kernel in launches.items():
        code = source.family_source(family) + kernel.declaration
        assert driver.compile_errors(code, [kernel.expression], architecture) is None
        spilled, used = map(int, re.search(r"(?s)(\d+) bytes stack.*Used (\d+)", logs[-1]).groups())
        assert round_up(used, 8) * round_up(prod(block), 32) <= 2**16, kernel.expression
        is_trimmed = architecture >= 100 and family in ("two_pass", "scatter_rows")
        assert spilled <= (0 if is_trimmed else 48), kernel.expression


def test_cupy_has_each_name_that_the_driver_uses():
    """Most of that file runs only on a GPU."""
    cuda = pytest.importorskip("cupy.cuda")
    text = (ROOT / "cuperm" / "_runtime" / "driver.py").read_text()
    used = set(re.findall(r"\b(runtime|driver|nvrtc)\.(\w+)", text))
    assert len(used) > 15
    assert [name for module, name in used if not hasattr(getattr(cuda, module), name)] == []


def test_headers_are_pasted_in_once():
    for file in source.KERNELS.glob("*.cu"):
        text = source.family_source(file.stem)
        assert "#include" not in text
        assert text.count("struct Vector {") == (file.stem != "probe")


def test_python_and_cuda_pad_tables_alike():
    padding = re.search(r"TABLE_PADDING = (\d+);", source.family_source("rows"))[1]
    assert int(padding) == TABLE_PADDING


@pytest.mark.parametrize(
    ("n", "start"), [(3, "Literal<2, 1, 0>"), (1024, "Literal<1023, "), (1025, "Named<order_")]
)
def test_the_permutation_is_in_the_name_expression(n, start):
    case = PermutationCase((2, n), 4, indices="reverse", specialize=True)
    assert start in case.kernels(H100)[0].expression
