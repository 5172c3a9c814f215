"""The examples in the docs and the docstrings run."""

import doctest
import re

import pytest

import cuperm.nn
from tests.helpers import ROOT

EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    assert "assert" in code, "an example shows its result by asserting it"
    exec(compile(code, "<example>", "exec"), {"__name__": "example"})


def test_docstrings():
    public = [*(getattr(cuperm, name) for name in cuperm.__all__), cuperm.nn.Permute]
    names = vars(cuperm) | vars(cuperm.nn)
    runner = doctest.DocTestRunner()
    for member in public:
        for test in doctest.DocTestFinder().find(member, module=False, globs=names):
            runner.run(test)
    assert (runner.failures, runner.tries > 5) == (0, True)
