"""The examples in the docs and the docstrings run, and the docstrings cover the API."""

import doctest
import inspect
import re
import sys
from types import ModuleType

import pytest

import cuperm.nn
from cuperm._fuse import Fused
from tests.helpers import ROOT

EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, monkeypatch):
    assert "assert" in code, "an example shows its result by asserting it"
    monkeypatch.setitem(
        sys.modules, "example", module := ModuleType("example")
    )  # Dynamo imports it
    exec(compile(code, "<example>", "exec"), vars(module))


def public_api():
    """Yields each public function and class, and each public member that cuperm gives a class."""
    for value in [*(getattr(cuperm, name) for name in cuperm.__all__), cuperm.nn.Permute, Fused]:
        if value is not Fused:  # Users get its instances from `fuse`, and never construct one.
            yield pytest.param(value, id=value.__name__)
        bases = [b for b in getattr(value, "__mro__", ()) if b.__module__.startswith("cuperm")]
        for name in sorted({name for base in bases for name in vars(base)}):
            if name == "__call__" or not name.startswith("_"):
                yield pytest.param(getattr(value, name), id=f"{value.__name__}.{name}")


every_public_member = pytest.mark.parametrize("member", [*public_api()])


@every_public_member
def test_docstring_examples(member):
    names = vars(cuperm) | vars(cuperm.nn)
    test = doctest.DocTestParser().get_doctest(member.__doc__, names, repr(member), None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
    assert test.examples or getattr(member, "__name__", "") not in [*cuperm.__all__, "Permute"]


@every_public_member
def test_docstring_lists_the_parameters_and_the_result(member):
    text = inspect.cleandoc(member.__doc__)
    assert text.splitlines()[0].endswith("."), "it starts with a one-line summary"
    if isinstance(member, property):
        return
    signature = inspect.signature(member)
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    listed = re.findall(r"^    \**(\w+): ", section, re.MULTILINE)
    assert listed == [name for name in signature.parameters if name != "self"]
    has_result = not inspect.isclass(member) and signature.return_annotation is not None
    assert ("\nReturns:\n" in text) == has_result
