"""Reads one JSON list of whole numbers, which may be a row, a column or the only key's value."""

import json
import re
from functools import partial

from cuperm._files.brackets import flattened
from cuperm._files.cells import line_at, line_of, whole_numbers
from cuperm._files.found import Found, UnreadableError

_KEY = re.compile(r'\s*+\{\s*+"(?:[^"\\]++|\\.)*+"\s*+:')


def is_object(source: str) -> bool:
    return bool(_KEY.match(source)) and source.rstrip().endswith("}")


def read(source: str) -> Found:
    if not source.strip():
        raise UnreadableError("it is empty")
    if key := _KEY.match(source):
        source = "\n" * key[0].count("\n") + source[key.end() :].rstrip()
        if other := re.search(r'"\s*+:', source):
            cause = "it has several keys; keep one list, as pandas does with orient='values'"
            raise UnreadableError(cause, line_at(source, other.start()))
        if not source.endswith("}"):
            raise UnreadableError("it does not end with the object's closing brace")
        source = source[:-1]
    if not re.match(r"\s*+\[", source):
        raise UnreadableError("it must hold a plain JSON list, such as [2, 0, 1]")
    try:
        json.loads(source, parse_int=len, parse_float=len)  # This only checks the syntax.
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not valid JSON ({error.msg})", error.lineno) from None
    except RecursionError:
        raise UnreadableError("the list is nested; it must be a plain one", 1) from None
    if '"' in source:
        cause = "the list holds a string; it must hold whole numbers"
        raise UnreadableError(cause, line_at(source, source.index('"')))
    start = source.index("[")
    inside = source[:start] + source[start + 1 : source.rindex("]")]
    cells = (flattened(inside) if "[" in inside else inside).replace(",", " ")
    return Found(whole_numbers(cells), partial(line_of, cells))
