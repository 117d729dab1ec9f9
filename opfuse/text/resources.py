"""Reads the blobs in a file's trailing `{-# dialect_resources: ... #-}`, to which `dense_resource<name>` refers."""

import re
from functools import cached_property

_SECTION = re.compile(r"^\s*\{-#", re.MULTILINE)
_BLOB = re.compile(r'(?:"([^"\n]*)"|([\w$.-]+))\s*:\s*"0x([^"]*)"')
_ALIGNMENT_DIGITS = 8  # a blob begins with its alignment, as four bytes


class Resources:
    def __init__(self, text: str) -> None:
        self._text = text
        section = _SECTION.search(text) if "{-#" in text else None
        self.start = section.start() if section else len(text)

    @cached_property
    def _blobs(self) -> dict[str, tuple[int, int]]:
        return {each[1] or each[2]: each.span(3) for each in _BLOB.finditer(self._text, self.start)}

    def contents(self, name: str) -> bytes:
        """Returns a blob's bytes. Raises KeyError if there is none, and ValueError if it is not hexadecimal."""
        first, last = self._blobs[name]
        return bytes.fromhex(self._text[first + _ALIGNMENT_DIGITS : last])
