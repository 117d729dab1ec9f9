"""Limits the nesting depth of a program's text, since parsing and printing recurse, and the expansion of aliases."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr
from xdsl.ir import Attribute, ParametrizedAttribute

from opfuse.support.errors import OpfuseError, Source

MAX_NESTING = 100
MAX_ALIAS_PARTS = 100_000  # each alias can double the size of the previous one
TOO_DEEP = f"brackets are nested too deeply: the limit is {MAX_NESTING}"

# The next bracket, past any comments, strings and arrows.
_BRACKET = re.compile(r'(?:[^-/"()\[\]{}<>]++|->?|//.*+|/|"(?:[^"\\\n]++|\\.)*+"?)*+(?:([(\[{<])|([)\]}>])|\Z)')


def check_brackets(source: Source) -> None:
    depth = 0
    for match in _BRACKET.finditer(source.text):
        if match.lastindex == 2:
            depth = max(depth - 1, 0)
        elif match.lastindex == 1 and (depth := depth + 1) > MAX_NESTING:
            raise OpfuseError(TOO_DEEP, source.locate(match.start(1)))


class _Extent(NamedTuple):
    depth: int
    parts: int


def _children(attribute: Attribute) -> Iterable[Attribute]:
    if isinstance(attribute, ArrayAttr):
        return attribute.data
    if isinstance(attribute, DictionaryAttr):
        return attribute.data.values()
    return attribute.parameters if isinstance(attribute, ParametrizedAttribute) else ()


class AliasSizes:
    """Measures the depth and size that aliased attributes would have when printed, without expanding them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Attribute, _Extent]] = {}  # by id, since hashing would expand the attribute

    def fits(self, attribute: Attribute) -> bool:
        depth, parts = self._measure(attribute)
        return depth <= MAX_NESTING and parts <= MAX_ALIAS_PARTS

    def _measure(self, attribute: Attribute) -> _Extent:
        if id(attribute) not in self._known:
            inner = [self._measure(child) for child in _children(attribute)]
            depth = max((each.depth + 1 for each in inner), default=0)
            self._known[id(attribute)] = attribute, _Extent(depth, 1 + sum(each.parts for each in inner))
        return self._known[id(attribute)][1]
