"""Implements `--split-input-file` and `--verify-diagnostics`, as in mlir-opt."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from opfuse.support.errors import Diagnostic, OpfuseError, Source

SEPARATOR = "// -----"
_SEPARATOR_LINE = re.compile(rf"^{SEPARATOR}[ \t\r]*$", re.MULTILINE)
_EXPECTED = re.compile(
    r"\bexpected-(error|warning|remark|note)(-re)?\s*(?:@\s*([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}"
)


def split(source: Source) -> Iterator[Source]:
    """Yields the chunks between separators. Their lines keep the numbers that they have in the file."""
    line = source.first_line
    for chunk in _SEPARATOR_LINE.split(source.text):
        yield Source(source.name, chunk, line)
        line += chunk.count("\n")


def _pattern(text: str, is_regex: bool) -> str:
    """Returns the regular expression for an expectation. With -re, text in nested `{{...}}` is left unescaped."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return "".join(f"(?:{part})" if position % 2 else re.escape(part) for position, part in enumerate(parts))


def _target_line(where: str | None, own: int, expecting_lines: set[int]) -> int | None:
    if where in ("above", "below"):  # the nearest line that is not itself an expectation
        step = -1 if where == "above" else 1
        while own in expecting_lines:
            own += step
        return own
    return None if where == "unknown" else own + int(where or 0)


def _is_elsewhere(diagnostic: Diagnostic, source: Source) -> bool:
    return diagnostic.place is not None and diagnostic.place.file != source.name


def unmet(source: Source, diagnostics: Sequence[Diagnostic]) -> list[OpfuseError]:
    """Returns an error for each unexpected diagnostic, and for each expected one that was not produced."""
    found = [(source.locate(match.start()), match) for match in _EXPECTED.finditer(source.text)]
    expecting_lines = {place.line for place, _ in found}
    unexpected, problems = dict(enumerate(diagnostics)), []
    by_line: dict[int | None, list[int]] = defaultdict(list)
    for number, each in unexpected.items():
        by_line[each.place.line if each.place and each.place.file == source.name else None].append(number)
    for place, match in found:
        severity, is_regex, where, text = match.groups()
        line = _target_line(where, place.line, expecting_lines)
        try:
            pattern = re.compile(_pattern(text, bool(is_regex)))
        except re.error as error:
            raise OpfuseError(f"bad regular expression: {error}", place).quote(source) from None
        for number in by_line[line]:
            if diagnostics[number].severity == severity and pattern.search(diagnostics[number].message):
                by_line[line].remove(number)
                del unexpected[number]
                break
        else:
            problems.append(OpfuseError(f'expected {severity} "{text}" was not produced', place))
    # No comment can stand beside a remark about a rule, since that is placed in the rule's own file.
    own = [each for each in unexpected.values() if each.severity != "remark" or not _is_elsewhere(each, source)]
    extra = [OpfuseError(f"unexpected {each.severity}: {each.message}", each.place) for each in own]
    return [problem.quote(source) for problem in (*extra, *problems)]
