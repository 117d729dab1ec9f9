"""mlir-opt's conventions for tests: `// -----` between chunks, and `// expected-error {{text}}`."""

import re
from collections.abc import Iterator, Sequence

from opfuse.support.errors import Diagnostic, OpfuseError, Source

SEPARATOR = "// -----"
_SEPARATOR_LINE = re.compile(rf"^{SEPARATOR}[ \t\r]*$", re.MULTILINE)
_EXPECTED = re.compile(
    r"\bexpected-(error|warning|remark|note)(-re)?\s*(?:@\s*([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}"
)


def split(source: Source) -> Iterator[Source]:
    """Each chunk, padded so that its lines keep their numbers."""
    lines_before = 0
    for chunk in _SEPARATOR_LINE.split(source.text):
        yield Source(source.name, "\n" * lines_before + chunk)
        lines_before += chunk.count("\n")


def _pattern(text: str, is_regex: bool) -> str:
    """With -re, the parts in a further pair of double braces are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return "".join(f"(?:{part})" if position % 2 else re.escape(part) for position, part in enumerate(parts))


def _meant_line(where: str | None, own: int, expecting_lines: set[int]) -> int | None:
    if where in ("above", "below"):  # the nearest line that is not itself an expectation
        step = -1 if where == "above" else 1
        while own in expecting_lines:
            own += step
        return own
    return None if where == "unknown" else own + int(where or 0)


def unmet(source: Source, diagnostics: Sequence[Diagnostic]) -> list[OpfuseError]:
    """An error for each diagnostic that nothing expects, and each expectation that nothing meets."""
    found = [(source.locate(match.start()), match) for match in _EXPECTED.finditer(source.text)]
    unexpected, problems = list(diagnostics), []
    for place, match in found:
        severity, is_regex, where, text = match.groups()
        line = _meant_line(where, place.line, {each.line for each, _ in found})
        try:
            pattern = re.compile(_pattern(text, bool(is_regex)))
        except re.error as error:
            raise OpfuseError(f"bad regular expression: {error}", place).quote(source) from None
        for diagnostic in unexpected:
            is_here = diagnostic.place is not None and diagnostic.place.file == source.name
            at = diagnostic.place.line if diagnostic.place and is_here else None
            if (diagnostic.severity, at) == (severity, line) and pattern.search(diagnostic.message):
                unexpected.remove(diagnostic)
                break
        else:
            problems.append(OpfuseError(f'expected {severity} "{text}" was not produced', place))
    surprises = [OpfuseError(f"unexpected {each.severity}: {each.message}", each.place) for each in unexpected]
    return [problem.quote(source) for problem in (*surprises, *problems)]
