"""Reads indices from text, in the forms that people type, export and paste.

Each step blanks out the syntax that it recognises but keeps the line feeds, so that an error
message can give the line number. Whatever remains must be numbers. The regular expressions never
backtrack, so parsing takes linear time.
"""

import codecs
import csv
import re
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cuperm._files import brackets, cells, titles
from cuperm._files.found import TABLE, Found, UnreadableError

# The little-endian byte-order mark of UTF-32 starts with that of UTF-16, so it is tested first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SIGNATURES = {
    b"\x93NUMPY": "a NumPy array; give it the suffix .npy",
    b"PK\x03\x04": "a zip archive, such as .npz, .pt or .xlsx; save the indices as .npy or text",
    b"\x1f\x8b": "compressed; unpack it first",
}

# Spreadsheet errors such as #N/A and #REF! stand for a missing index, so they are not comments.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]{3,6}[!?](?! +[a-z]))[^\n]*+")
# A header whose first cell is empty, above a row whose first cell is 0 or 1
_LABELS = re.compile(r'(?m)^(?:"")?+([,;\t])[^\n]++(?=\n(?: *+\n)*+"?+[01]"?+\1)')
# A header without any names, above rows that hold nothing but their labels
_NAMELESS = re.compile(r'(?m)^[ \t]*+""[,;\t "]*+$|\A([,;\t])\n[01]\1$')
# Two cells whose separator is not a semicolon
_JOINED_CELLS = re.compile(r"[^\s,;][ \t,]++[^\s,;]")
_EMPTY_CELL = re.compile(r"[,;][ \t]*+[,;]")
_EMPTY_INNER_CELL = re.compile(r"[\d.][ \t]*+[,;][ \t]*+[,;][,; \t]*+\S")
_EMPTY_FIRST_CELL = re.compile(
    r"(?:[,; \t]*+\n)*+ [ \t]*+[,;][,; \t]*+ [^\s,;]++[ \t]*+[,;][ \t]*+[^\s,;]", re.VERBOSE
)
_TWO_LINES = re.compile(r"\s*+[^\n]++\s++\S")

_ONLY_LABELS = "it holds the rows' labels, but no indices"


def decoded(data: bytes) -> str:
    """Decodes the bytes of a text or JSON file, and converts all line endings to line feeds."""
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise UnreadableError(f"it is not text, but {kind}")
    # Every code page encodes digits as ASCII does. Bytes that do not decode are either in a title
    # or rejected later.
    text = data.decode(_encoding(data), errors="replace").removesuffix("\x1a")
    if "\0" in text:
        raise UnreadableError("it is not text; save the indices as .npy, .json or text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a byte-order mark is recognised by its final ASCII character.
    if len(data) % 2 == 0 and b"\0" in data[-2:]:
        return "utf-16-le" if data[-1] == 0 else "utf-16-be"
    return "utf-8-sig"


def read(source: str) -> Found:
    source = _COMMENT.sub("", source)
    above, body = titles.split(source)
    first = cells.LINE.search(body)
    header = first and _LABELS.search(source)
    is_on_top = first and header and len(source) - header.start() >= len(body) - first.start()
    if header and is_on_top and (labelled := _without_labels(source, header)):
        return labelled
    items = brackets.unwrapped(body)
    is_bare, body = items is None, _without_separators(body if items is None else items)
    has_lines = _TWO_LINES.match(body)
    try:
        values = cells.whole_numbers(body)
    except UnreadableError as error:
        is_first = is_bare and has_lines and error.line == cells.line_of(body, 0)
        hint = "; if this line is a title, start it with #" if is_first else ""
        raise UnreadableError(f"{error}{hint}", error.line) from None
    if is_bare:  # Only a list in brackets may wrap over several lines.
        if not len(values):
            raise UnreadableError("it is empty, or holds nothing but comments")
        if has_lines and (pair := cells.TWO_CELLS.search(body)):
            cause = f"{TABLE}, or if it is one wrapped list, put it in [ ]"
            raise UnreadableError(cause, cells.line_at(body, pair.start()))
        if (nameless := _NAMELESS.search(source)) and _are_labels(values):
            raise UnreadableError(_ONLY_LABELS, cells.line_at(source, nameless.start()))
    remark = titles.check(above, values, is_bare)
    if is_bare and has_lines and not above and values[0] == 0 and (values == 0).sum() == 2:
        remark = " (if the first 0 is pandas' header, write the file with header=False)"
    return Found(values, partial(cells.line_of, body), remark)


def _are_labels(values: NDArray[np.int64]) -> bool:
    return bool((np.diff(values) == 1).all())


def _without_labels(source: str, header: re.Match[str]) -> Found | None:
    """Reads a table whose first column holds the row numbers that pandas and R write.

    Returns None if the text is not such a table.
    """
    try:
        headings = next(csv.reader([header[0].rstrip(",;\t ")], delimiter=header[1]))
    except csv.Error:
        return None
    if len(headings) < 2 or not all(headings[1:]):
        return None
    line, width = cells.line_at(source, header.start()), len(headings)
    body = _without_separators("\n" * (line - 1) + source[header.end() :])
    values, rows = cells.whole_numbers(body), sum(1 for _ in cells.LINE.finditer(body))
    if len(values) == rows and _are_labels(values):
        raise UnreadableError(_ONLY_LABELS, line)
    if rows == 1 and len(values) < width > 2 and source.rstrip(" \n").endswith(header[1]):
        raise UnreadableError("the row has an empty cell", cells.line_of(body, 0))
    # Two different values are really two indices below an indented title.
    is_pair = len(values) == 2 and values[0] != values[1]
    if is_pair or len(values) != rows * width or (rows > 1 and width > 2):
        return None
    table = values.reshape(rows, width)
    if not _are_labels(table[:, 0]):
        return None
    return Found(table[:, 1:].ravel(), lambda at: cells.line_of(body, at + at // (width - 1) + 1))


def _without_separators(body: str) -> str:
    body = body.replace('"', " ").replace("'", " ")
    gap = _EMPTY_FIRST_CELL.match(body) or (
        _EMPTY_CELL.search(body) and _EMPTY_INNER_CELL.search(body)
    )
    if gap:
        raise UnreadableError("the row has an empty cell", cells.line_at(body, gap.end()))
    # MATLAB separates the rows of a matrix with semicolons.
    if ";" in body.strip(",; \t\n") and (pair := _JOINED_CELLS.search(body)):
        raise UnreadableError(TABLE, cells.line_at(body, pair.start()))
    return body.replace(",", " ").replace(";", " ")
