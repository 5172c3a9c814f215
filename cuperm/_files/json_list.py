"""Reads a .json file: one plain list of whole numbers."""

import json
import re
from functools import partial

from cuperm._files.cells import line_at, line_of, whole_numbers
from cuperm._files.found import Found, UnreadableError


def read(source: str) -> Found:
    if not source.strip():
        raise UnreadableError("it is empty")
    if not re.match(r"\s*\[", source):
        raise UnreadableError("it must hold a plain JSON list, such as [2, 0, 1]")
    # Before parsing, which would recurse as deep as the nesting goes
    if inner := re.compile(r"[\[{]").search(source, source.index("[") + 1):
        cause = "the list is nested; it must be a plain one, such as [2, 0, 1]"
        raise UnreadableError(cause, line_at(source, inner.start()))
    try:
        json.loads(source, parse_int=len, parse_float=len)  # for its syntax alone
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not valid JSON ({error.msg})", error.lineno) from None
    if '"' in source:
        cause = "the list holds a string; it must hold whole numbers"
        raise UnreadableError(cause, line_at(source, source.index('"')))
    cells = source.replace("[", " ").replace("]", " ").replace(",", " ")
    return Found(whole_numbers(cells), partial(line_of, cells))
