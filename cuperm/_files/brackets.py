"""Extracts a list from the brackets and other syntax that a language puts around it."""

import re

from cuperm._files import cells
from cuperm._files.found import TABLE, UnreadableError

# This matches openings such as `p = np.array([`, `p <- c(`, `{` and `(`, but not `(zero-based)`.
OPENING = re.compile(
    r"""(?:\w++\ *+(?:[=:]|<-)\ *+)?+ (?P<call>[\w.]++\(\s*+(?=\[))?+ (?P<r>c(?=\())?+
        (?P<bracket>[\[({]) (?=[\s\[]*+(?:[-+'"\d\].]|[\w.]++\())""",
    re.VERBOSE,
)
_CLOSING = {"[": "]", "(": ")", "{": "}"}
# This matches trailing arguments such as `, np.int32)` and `, device=torch.device('cuda'))`.
_KEYWORDS = re.compile(
    r"""(?: \s*+,\s*+ [a-z][\w.]*+ (?: \ *+=\ *+ [\w.:'"<>]++ (?:\([\w:'"]*+\))?+ )?+ )*+
        [\s,]*+\)""",
    re.VERBOSE,
)
_SCALAR = re.compile(r"(?:np\.u?int\d{1,2}|np\.float\d\d|tensor)\(")
_SCALAR_END = re.compile(r"(?:, \w++=[\w.:']++){0,2}+\)")
# MATLAB continues a line with `...`.
_CONTINUATION = re.compile(r"(?<!, )\.\.\.(?=[ \t]*+\n\s*+\])|\.\.\.(?=[ \t]*+\n\s*+[-+\d])")
# R prints a position such as `[1]` at the start of each line.
_POSITION = re.compile(r"^ *+\[([1-9][0-9]{0,9})\](?= ++\d)", re.MULTILINE)


def unwrapped(body: str) -> str | None:
    """Returns the list's items, each on its original line, or None if nothing encloses them."""
    start = len(body) - len(body.lstrip())
    if _POSITION.match(body, body.rfind("\n", 0, start) + 1):
        return _without_positions(body)
    opening = OPENING.match(body, start)
    _refuse_ellipsis(body := _CONTINUATION.sub("   ", body) if opening else body)
    return _inside(body, opening) if opening else None


def _refuse_ellipsis(body: str) -> None:
    for ellipsis in ("...", "…"):
        if ellipsis in body:
            cause = (
                f"this print-out is cut short with {ellipsis}; write the indices with numpy.save, "
                "or if the list goes on, end the line there and put it all in [ ]"
            )
            raise UnreadableError(cause, cells.line_at(body, body.index(ellipsis)))


def _without_positions(body: str) -> str:
    """Checks and removes the position that R prints before the first item of each line."""
    count = end = 0
    for marker in _POSITION.finditer(body):
        count += len(body[end : marker.start()].split())
        if int(marker[1]) != count + 1:
            cause = f"this line starts at position {marker[1]}, but {count:,} indices come before"
            raise UnreadableError(cause, cells.line_at(body, marker.start()))
        end = marker.end()
    if cut := re.search(r"\[ reached ", body):
        cause = "this print-out is cut short by max.print; write the indices with write.csv"
        raise UnreadableError(cause, cells.line_at(body, cut.start()))
    return _POSITION.sub(" ", body)


def _inside(body: str, opening: re.Match[str]) -> str:
    start = opening.end()
    if opening["bracket"] == "{" and ":" in body[start:]:
        cause = "this is a dictionary; keep only its list, or save it as JSON"
        raise UnreadableError(cause, cells.line_at(body, start))
    end = body.rfind(_CLOSING[opening["bracket"]])
    keywords = _KEYWORDS.match(body, end + 1)
    if end < start or (opening["call"] and ")" not in body[end:]):
        line = cells.line_at(body, opening.start())
        raise UnreadableError("a bracket is never closed, so the list may be cut short", line)
    last = keywords.end() if keywords and opening["call"] else end + 1
    if extra := cells.LINE.search(body, last):
        raise UnreadableError("more follows the list", cells.line_at(body, extra.start()))
    inside = "\n" * body.count("\n", 0, start) + body[start:end]
    if "(" in inside:
        bare, scalars = _SCALAR.subn(" ", inside)
        if scalars == bare.count(")"):
            inside = _SCALAR_END.sub(" ", bare)
    if opening["r"]:
        inside = re.sub(r"(?<=[0-9])L\b", " ", inside)  # R marks an integer with the suffix L.
    if opening["bracket"] == "(" and "," not in inside and cells.TWO_CELLS.search(inside):
        cause = "this may be cycle notation; list the indices themselves, bare or in [ ]"
        raise UnreadableError(cause, cells.line_at(body, start))
    return flattened(inside) if "[" in inside else inside


def flattened(inside: str) -> str:
    """Removes the inner brackets of a matrix, which must have only one row or one column."""
    one_row, one_column = r"\s*+\[[^\[\]]*+\][\s,]*+", r"(?:\s*+\[\s*+[^\s,;\[\]]++\s*+\],?+)++\s*+"
    if not (re.fullmatch(one_row, inside) or re.fullmatch(one_column, inside)):
        raise UnreadableError(TABLE, cells.line_at(inside, inside.index("[")))
    return inside.replace("[", " ").replace("]", " ")
