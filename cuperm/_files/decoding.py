"""From a text file's bytes to its characters."""

import codecs

from cuperm._files.found import UnreadableError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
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


def decoded(data: bytes) -> str:
    """With every line ending in a line feed."""
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise UnreadableError(f"it is not text, but {kind}")
    # Any code page has ASCII's digits. What does not decode is in a title, or is refused later.
    text = data.decode(_encoding(data), errors="replace").removesuffix("\x1a")
    if "\0" in text:
        raise UnreadableError("it is not text; save the indices as .npy, .json or text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if len(data) % 2 == 0 and b"\0" in data[-2:]:  # UTF-16 with no mark, ending in ASCII
        return "utf-16-le" if data[-1] == 0 else "utf-16-be"
    return "utf-8-sig"
