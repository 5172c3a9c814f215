"""Reads indices from text, as people type, export and paste them.

Each step blanks out what it has understood and keeps the line feeds, so that a message can name its
line. Whatever is left must be a number. The patterns never backtrack, so time is linear.
"""

import re
from functools import partial
from itertools import groupby

from cuperm._files import cells
from cuperm._files.found import Found, UnreadableError

MAX_TITLES = 50  # lines above the numbers

# A spreadsheet's errors, such as #N/A and #REF!, are no comments: an index is missing there.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]{3,6}[!?](?! +[a-z]))[^\n]*+")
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
# As in `, np.int32)` and `, device=torch.device('cuda'))`
_KEYWORDS = re.compile(
    r"""(?: \s*+,\s*+ [a-z][\w.]*+ (?: \ *+=\ *+ [\w.:'"<>]++ (?:\([\w:'"]*+\))?+ )?+ )*+
        [\s,]*+\)""",
    re.VERBOSE,
)
_SCALAR = re.compile(r"(?:np\.u?int\d{1,2}|np\.float\d\d|tensor)\(")
_SCALAR_END = re.compile(r"(?:, \w++=[\w.:']++){0,2}+\)")
_JOINED_CELLS = re.compile(r"[^\s,;][ \t,]++[^\s,;]")  # by something other than a semicolon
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
    try:
        values = cells.whole_numbers(body)
    except UnreadableError as error:
        is_first = error.line == cells.line_of(body, 0) and _TWO_LINES.match(body)
        hint = "; if this line is a title, start it with #" if is_first and not opening else ""
        raise UnreadableError(f"{error}{hint}", error.line) from None
    if not opening:  # within brackets, lines may wrap
        if not len(values):
            raise UnreadableError("it is empty, or holds nothing but comments")
        if (pair := _TWO_CELLS.search(body)) and _TWO_LINES.match(body):
            cause = f"{_TABLE}, or if it is one wrapped list, put it in [ ]"
            raise UnreadableError(cause, cells.line_at(body, pair.start()))
    remark = _check_titles(titles, len(values))
    if not (titles or opening) and values[0] == 0 and (values == 0).sum() == 2:
        remark = " (if the first 0 is pandas' header, write the file with header=False)"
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
    """Refuses a title that holds a permutation, or the indices that would make a longer one. One
    number proves nothing, as a title may well give the length. Answers a remark for messages."""
    remark = ""
    for line, title in titles.items():
        words = re.split(r"""[\s,;:"'\[\]()]++""", title)
        grouped = groupby(words, lambda word: word.isdecimal() and len(word) < 11)
        runs = [list(map(int, run)) for are_numbers, run in grouped if are_numbers]
        if any(map(_is_shuffled, runs)):
            raise UnreadableError("this line holds a permutation too; keep one in a file", line)
        numbers = sorted(number for run in runs for number in run)
        if len(numbers) < 2:
            continue
        if numbers[0] - length in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1:
            raise UnreadableError("words stand among the indices; start a comment with #", line)
        remark = f" (line {line} was taken for a title)"
    return remark


def _is_shuffled(numbers: list[int]) -> bool:
    """Numbers that only count up may be the names of columns."""
    counted = list(range(first := min(numbers), first + len(numbers)))
    return first in (0, 1) and numbers != counted == sorted(numbers)


def _inside_brackets(body: str, opening: re.Match[str]) -> str:
    """The items of a list, tuple, array or tensor as Python prints it."""
    start = opening.end()
    end = body.rfind("]" if opening["bracket"] == "[" else ")")
    keywords = _KEYWORDS.match(body, end + 1)
    if end < start or (opening["call"] and ")" not in body[end:]):
        line = cells.line_at(body, opening.start())
        raise UnreadableError("a bracket is never closed, so the list may be cut short", line)
    last = keywords.end() if keywords and opening["call"] else end + 1
    if extra := _LINE.search(body, last):
        raise UnreadableError("more follows the list", cells.line_at(body, extra.start()))
    inside = "\n" * body.count("\n", 0, start) + body[start:end]
    if "(" in inside:
        bare, scalars = _SCALAR.subn(" ", inside)
        if scalars == bare.count(")"):
            inside = _SCALAR_END.sub(" ", bare)
    if opening["bracket"] == "(" and "," not in inside and _TWO_CELLS.search(inside):
        cause = "this may be cycle notation; list the indices themselves, bare or in [ ]"
        raise UnreadableError(cause, cells.line_at(body, start))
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
    if ";" in body.strip(",; \t\n") and (pair := _JOINED_CELLS.search(body)):  # MATLAB's rows
        raise UnreadableError(_TABLE, cells.line_at(body, pair.start()))
    return body.replace(",", " ").replace(";", " ")
