"""Imports run one way, those inside functions and under TYPE_CHECKING too."""

import ast
import re

import pytest

from tests.helpers import ROOT

# Each may import itself and the layers after its own. Those that share a layer are strangers.
LAYERS = [
    ["_commands"],
    ["nn"],
    ["__init__", "__main__"],
    ["_accelerate", "_fuse"],
    ["_functions", "_scatter"],
    ["_owned_indices"],
    ["_arguments"],
    ["_permutation"],
    ["_index_map"],
    ["_reordering"],
    ["_backends", "_files"],
    ["_runtime"],
    ["_ops", "_planning"],
    ["_task"],
    ["_indices"],
    ["_cache", "_dynamo", "_layout", "_torch_spellings"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}

# Where else than in the commands each library may be imported
HOMES = {
    "torch": r"_backends/(torch/.*|__init__)|nn|_dynamo|_permutation|_ops/extents"
    r"|_fuse/examples/torch_tensors|_accelerate/(?!__init__|costs|work|profiler/report).*",
    "cupy": r"_backends/__init__|(_backends|_fuse/examples)/cupy_arrays"
    r"|_runtime/(driver|installation)",
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.glob("cuperm/**/*.py")), ids=lambda path: path.stem)
def test_imports_run_one_way(path):
    own = path.relative_to(ROOT / "cuperm").with_suffix("")
    for package, *rest in imported(path):
        if package == "cuperm":
            part = rest[0] if rest and rest[0] in DEPTHS else "__init__"
            assert part == own.parts[0] or DEPTHS[part] > DEPTHS[own.parts[0]], (own, part)
        elif package in HOMES:
            assert re.fullmatch(f"_commands/.*|{HOMES[package]}", own.as_posix()), (own, package)


def test_no_test_file_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        assert not [parts for parts in imported(path) if "test_" in ".".join(parts)], path
