"""Finds the title lines above the numbers, and makes sure that none of them hides an index."""

import re
from itertools import groupby
from typing import Any

from numpy.typing import NDArray

from cuperm._files import brackets, cells
from cuperm._files.found import UnreadableError

MAX_TITLES = 50

_NO_TITLE = re.compile(
    r"""[\W_]*+\d | ["']?+(?: \.\.\. | … | \#[A-Z] | (?i:-?inf|nan|n/?a|none|null|true|false)
        ["']?+ \s*+ (?:$|[,;\d]) )""",
    re.VERBOSE,
)
_LAST_NUMBER = re.compile(rf"(?P<label>.*?)(?P<number>{cells.NUMBER.pattern})[\s,;\"']*+")
# The first index may follow a usual name for indices, a row label or a garbled byte-order mark.
# After any other word, a number that equals the length most likely just states the length.
_LEAD_IN = re.compile(
    r"""(?ix) (?:.*\W)? (?:p|x|perm|permutation|order|idx|index|indices|values|data) \W+
        | \D*[,;\t]\W* | [^a-z\s:=\uff1a]+ | [^a-z\s:=\uff1a]{3}\ +"""
)
_COUNT = re.compile(r"(?i)\b(?:n|num|number|count|length|size)\b")


def split(source: str) -> tuple[dict[int, str], str]:
    """Returns the title lines by line number, and the text with those lines blanked out."""
    titles: dict[int, str] = {}
    start, line = 0, cells.LINE.search(source)
    while line and len(titles) < MAX_TITLES:
        following = cells.LINE.search(source, line.end())
        is_data = _NO_TITLE.match(line[0]) or brackets.OPENING.match(source, line.start())
        if is_data or not following:
            break
        titles[cells.line_at(source, line.start())] = line[0]
        start, line = line.end(), following
    return titles, "\n" * source.count("\n", 0, start) + source[start:]


def check(titles: dict[int, str], values: NDArray[Any], is_bare: bool) -> str:
    """Rejects a title that holds a permutation, or indices that would extend this one.

    Returns a remark to append to later error messages.
    """
    remark, length = "", len(values)
    if is_bare and titles and _may_lead(titles[last := max(titles)], values):
        cause = "the number that ends this line may be the first index; put it on a line of its own"
        raise UnreadableError(f"{cause}, or if the line is a title, start it with #", last)
    for line, title in titles.items():
        words = re.split(r"""[\s,;:"'\[\]()]++""", title)
        grouped = groupby(words, lambda word: word.isdecimal() and len(word) < 11)
        runs = [list(map(int, run)) for are_numbers, run in grouped if are_numbers]
        if any(map(_is_shuffled, runs)):
            raise UnreadableError("this line holds a permutation too; keep one in a file", line)
        numbers = sorted(number for run in runs for number in run)
        is_run = len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1
        if is_run and numbers[0] - length in (0, 1):
            raise UnreadableError("words stand among the indices; start a comment with #", line)
        remark = f" (line {line} was taken for a title)" if numbers else remark
    return remark


def _is_shuffled(numbers: list[int]) -> bool:
    """Tests for a permutation other than the identity, which could just be column names."""
    counted = list(range(first := min(numbers), first + len(numbers)))
    return first in (0, 1) and numbers != counted == sorted(numbers)


def _may_lead(title: str, values: NDArray[Any]) -> bool:
    """Returns whether the title may end in the first index.

    That can only be the highest index, because without any other the rest would not be a
    permutation.
    """
    found = _LAST_NUMBER.fullmatch(title[-80:])
    if not (found and len(values) and _LEAD_IN.fullmatch(found["label"])):
        return False
    highest = len(values) + (values.min() == 1)
    return bool(float(found["number"]) == highest) and not _COUNT.search(found["label"])
