"""NVRTC takes every family for every architecture. No GPU is needed."""

import re

import pytest

from cuperm._commands.check import compile_kernels
from cuperm._commands.check.case import Case
from cuperm._commands.check.cases import quick_cases
from cuperm._launch import installation, source
from cuperm._planning.program import TABLE_PADDING
from tests.gpus import H100, T4


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 100, 120])
def test_kernels_compile(architecture):
    if missing := installation.fault():
        pytest.skip(missing)
    cases = [case for case in quick_cases() if case.itemsize == 2]
    gpu = H100 if architecture >= 90 else T4
    families = {kernel.family for case in cases for kernel in case.kernels(gpu)}
    assert len(families) == (19 if gpu is H100 else 17)
    assert compile_kernels(cases, gpu, architecture) >= 10


def test_narrow_words_stay_out_of_local_memory(monkeypatch):
    """A pack that lands there costs up to nine tenths of a kernel's speed."""
    if missing := installation.fault():
        pytest.skip(missing)
    from cuperm._launch import driver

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
        Case((1000, 514, 64), 1, axes=(0, 2, 1)),  # stored in pairs
        *(Case((200, n), size, module="forward") for n in (70_000, 70_001) for size in (1, 2)),
    ]
    assert compile_kernels(cases, H100, 90) >= 10


def test_headers_are_pasted_in_once():
    for file in source.KERNELS.glob("*.cu"):
        text = source.family_source(file.stem)
        assert "#include" not in text
        assert text.count("struct Pack {") == (file.stem != "probe")


def test_python_and_cuda_pad_tables_alike():
    padding = re.search(r"TABLE_PADDING = (\d+);", source.family_source("rows"))[1]
    assert int(padding) == TABLE_PADDING


@pytest.mark.parametrize(
    ("n", "start"), [(3, "Literal<2, 1, 0>"), (1024, "Literal<1023, "), (1025, "Named<order_")]
)
def test_the_permutation_is_in_the_name_expression(n, start):
    assert start in Case((2, n), 4, perm="reverse", specialize=True).kernels(H100)[0].expression
