"""The planners and the CUDA sources agree on each kernel's arguments, by name."""

import re
import subprocess
from collections import defaultdict
from functools import cache
from struct import calcsize

import pytest

from cuperm._commands.check.quick_cases import quick_cases
from cuperm._planning import params
from cuperm._runtime import source
from tests.cpu_cuda import HAS_COMPILER
from tests.gpus import H100, T4
from tests.helpers import ROOT

FAMILIES = sorted(file.stem for file in source.KERNELS.glob("*.cu") if file.stem != "probe")

# Only the kernel's declaration is instantiated, which is much quicker than its body.
PARAMS_OF = """
template <class Params, class... Pointers>
Params params_of(void (*kernel)(const char*, char*, const void*, Params, Pointers...));
"""

needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs g++ on Linux")


@cache
def launches():
    """For each family, one (config, kernel) for each distinct lookup and set of argument names."""
    distinct = defaultdict(dict)
    for case in quick_cases():
        op = case.op()
        for program in (case.program(gpu, op) for gpu in (H100, T4)):
            for launch in program.launches:
                config, kernel = launch.config, source.kernel_for(launch, program, op.applied)
                lookup = config.lookup or re.match(r"\w+<\w+, (\w+)", kernel.expression)[1]
                layout = tuple(field[:3] for field in params.fields(config.params))
                key = lookup, layout, *template_names(config), *config.further_pointers
                distinct[config.family].setdefault(key, (config, kernel))
    return {family: list(found.values()) for family, found in distinct.items()}


def template_names(config):
    return "Word", "Lookup", *config.template_args, *config.compiled_in_args


def declared_names(family):
    """The names of a kernel's template parameters, and of its function parameters."""
    pattern = rf"template <([^>]*)>\s*__global__[^{{]*?\b{family}\(([^)]*)\) \{{"
    template, function = re.search(pattern, source.family_source(family)).groups()
    function = re.sub(r"<[^>]*>", "", function)
    return ([re.search(r"\w*$", p)[0] for p in text.split(",")] for text in (template, function))


def layout_errors(family, text):
    """The messages of the static assertions that fail if `text` is the family's source."""
    declarations = dict.fromkeys(kernel.declaration for _, kernel in launches()[family])
    lines = ['#include "shim.h"', text, PARAMS_OF, *declarations]
    for number, (config, kernel) in enumerate(launches()[family]):
        struct = f"Params{number}"
        claims = [("size", f"sizeof({struct}) == {len(params.packed(config.params))}")]
        for name, offset, code, _ in params.fields(config.params):
            claims.append((f"offset of {name}", f"offsetof({struct}, {name}) == {offset}"))
            claims.append((f"size of {name}", f"sizeof({struct}::{name}) == {calcsize(code)}"))
        lines.append(f"using {struct} = decltype(params_of({kernel.expression}));")
        lines += [f'static_assert({claim}, "{message}");' for message, claim in claims]
    flags = "-std=c++17", "-w", "-fsyntax-only", f"-I{ROOT / 'tests' / 'cpu_cuda'}", "-xc++"
    run = subprocess.run(
        ["g++", *flags, "-"], input="\n".join(lines), capture_output=True, text=True
    )
    errors = set(re.findall(r"error: (?:static assertion failed: )?(.*)", run.stderr))
    assert bool(errors) == bool(run.returncode), run.stderr
    return errors


@pytest.mark.parametrize("family", FAMILIES)
def test_template_arguments_have_the_kernels_names(family):
    declared, _ = declared_names(family)
    used = {template_names(config) for config, _ in launches()[family]}
    # A parameter pack comes last, and may be empty.
    has_pack = f"... {declared[-1]}>" in source.family_source(family)
    assert used - {tuple(declared[:-1]) if has_pack else None} == {tuple(declared)}


@pytest.mark.parametrize("family", FAMILIES)
def test_trailing_pointers_have_the_kernels_names(family):
    _, declared = declared_names(family)
    used = {("params", *config.further_pointers) for config, _ in launches()[family]}
    assert used == {tuple(declared[3:])}


@needs_compiler
@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_have_the_structs_layout(family):
    assert layout_errors(family, source.family_source(family)) == set()


@needs_compiler
@pytest.mark.parametrize(
    ("wrong", "errors"),
    [
        ("i32 height, width;", {"offset of tile.width", "offset of tile.height"}),
        ("i32 width; i16 height;", {"size of tile.height"}),
    ],
)
def test_swapped_or_narrowed_members_are_caught(wrong, errors):
    """Neither changes the size of the struct."""
    text = source.family_source("rows")
    assert layout_errors("rows", text.replace("i32 width, height;", wrong)) == errors
