"""Reads indices from text, as people type, export and paste them.

Each step blanks out what it has understood and keeps the line feeds, so that a message can name its
line. Whatever is left must be a number. The patterns never backtrack, so time is linear.
"""

import re
from functools import partial

from cuperm._files import cells
from cuperm._files.found import Found, UnreadableError

MAX_TITLES = 50  # lines above the numbers

# A spreadsheet's errors, such as #N/A and #REF!, are no comments: an index is missing there.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]{3,6}[!?])[^\n]*+")
_LINE = re.compile(r"[^\s,;][^\n]*+")
_NO_TITLE = re.compile(
    r"""[\W_]*+\d | ["']?+(?: \.\.\. | … | \#[A-Z] | (?i:-?inf|nan|n/?a|none|null|true|false)
        ["']?+ \s*+ (?:$|[,;\d]) )""",
    re.VERBOSE,
)
# As in `p = np.array([` and `(`, but not `(zero-based)`
_OPENING = re.compile(
    r"""(?:\w++\ *+[=:]\ *+)?+ (?P<call>[\w.]++\(\s*+(?=\[))?+ (?P<bracket>[\[(])
        (?=[\s\[]*+(?:[-+'"\d\].]|[\w.]++\())""",
    re.VERBOSE,
)
_KEYWORDS = re.compile(r"""(?:\s*+,\s*+\w++=[\w.:'"<>]++)*+\s*+\)""")
_SCALAR = re.compile(r"(?:np\.u?int\d{1,2}|np\.float\d\d|tensor)\(")
_EMPTY_CELL = re.compile(r"[,;][ \t]*+[,;]")
_EMPTY_INNER_CELL = re.compile(r"[\d.][ \t]*+[,;][ \t]*+[,;][,; \t]*+\S")
_EMPTY_FIRST_CELL = re.compile(
    r"(?:[,; \t]*+\n)*+ [ \t]*+[,;][,; \t]*+ [^\s,;]++[ \t]*+[,;][ \t]*+[^\s,;]", re.VERBOSE
)
_TWO_CELLS = re.compile(r"[^\S\n](?<=\S.)[^\S\n]*+\S")
_TWO_LINES = re.compile(r"\s*+[^\n]++\s++\S")

_TABLE = "this is a table of several rows and columns; keep one row or one column"


def read(source: str) -> Found:
    titles, body = _split_titles(_COMMENT.sub("", source))
    for ellipsis in ("...", "…"):
        if ellipsis in body:
            cause = (
                f"this print-out is cut short with {ellipsis}; write the indices with numpy.save"
            )
            raise UnreadableError(cause, cells.line_at(body, body.index(ellipsis)))
    opening = _OPENING.match(body, len(body) - len(body.lstrip()))
    body = _without_separators(_inside_brackets(body, opening) if opening else body)
    values = cells.whole_numbers(body)
    if not opening:  # within brackets, lines may wrap
        if not len(values):
            raise UnreadableError("it is empty, or holds nothing but comments")
        if (pair := _TWO_CELLS.search(body)) and _TWO_LINES.match(body):
            cause = f"{_TABLE}, or if it is one wrapped list, put it in [ ]"
            raise UnreadableError(cause, cells.line_at(body, pair.start()))
    remark = _check_titles(titles, len(values))
    return Found(values, partial(cells.line_of, body), remark)


def _split_titles(source: str) -> tuple[dict[int, str], str]:
    """The lines of words above the numbers, by line number, and the text without them."""
    titles: dict[int, str] = {}
    start, line = 0, _LINE.search(source)
    while line and len(titles) < MAX_TITLES:
        following = _LINE.search(source, line.end())
        if not following or _NO_TITLE.match(line[0]) or _OPENING.match(source, line.start()):
            break
        titles[cells.line_at(source, line.start())] = line[0]
        start, line = line.end(), following
    return titles, "\n" * source.count("\n", 0, start) + source[start:]


def _check_titles(titles: dict[int, str], length: int) -> str:
    """Refuses a title that holds the very indices that would make a longer permutation. One number
    proves nothing, as a title may well give the length. Answers a remark for other messages."""
    remark = ""
    for line, title in titles.items():
        words = re.split(r"""[\s,;:"'\[\]()]++""", title)
        numbers = sorted(int(word) for word in words if word.isdecimal() and len(word) < 11)
        if len(numbers) < 2:
            continue
        if numbers[0] - length in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1:
            raise UnreadableError("words stand among the indices; start a comment with #", line)
        remark = f" (line {line} was taken for a title)"
    return remark


def _inside_brackets(body: str, opening: re.Match[str]) -> str:
    """The items of a list, tuple, array or tensor as Python prints it."""
    start = opening.end()
    end = body.rfind("]" if opening["bracket"] == "[" else ")")
    keywords = _KEYWORDS.match(body, end + 1)
    if end < start or (opening["call"] and not keywords):
        line = cells.line_at(body, opening.start())
        raise UnreadableError("a bracket is never closed, so the list may be cut short", line)
    last = keywords.end() if keywords and opening["call"] else end + 1
    if extra := _LINE.search(body, last):
        raise UnreadableError("more follows the list", cells.line_at(body, extra.start()))
    inside = "\n" * body.count("\n", 0, start) + body[start:end]
    if "(" in inside:
        bare, scalars = _SCALAR.subn(" ", inside)
        if scalars == bare.count(")"):
            inside = bare.replace(")", " ")
    return _flattened(inside) if "[" in inside else inside


def _flattened(inside: str) -> str:
    """Of a matrix with one row or one column."""
    one_row, one_column = r"\s*+\[[^\[\]]*+\][\s,]*+", r"(?:\s*+\[\s*+[^\s,;\[\]]++\s*+\],?+)++\s*+"
    if not (re.fullmatch(one_row, inside) or re.fullmatch(one_column, inside)):
        raise UnreadableError(_TABLE, cells.line_at(inside, inside.index("[")))
    return inside.replace("[", " ").replace("]", " ")


def _without_separators(body: str) -> str:
    body = body.replace('"', " ").replace("'", " ")
    gap = _EMPTY_FIRST_CELL.match(body) or (
        _EMPTY_CELL.search(body) and _EMPTY_INNER_CELL.search(body)
    )
    if gap:
        raise UnreadableError("the row has an empty cell", cells.line_at(body, gap.end()))
    return body.replace(",", " ").replace(";", " ")
