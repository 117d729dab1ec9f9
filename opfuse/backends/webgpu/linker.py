"""Makes a WGSL module of a variant. WGSL has no templates and no includes, so this stands in for both.

A module is the entry point, and the top-level declarations that it reaches. Each is looked up in the variant's source,
then in its kernel's file, then in device/. On the way, four things are done to its text:

- The variant's instance, such as "WIDTH=4, INDEX=i32", defines a constant for each number or flag. Any other value
  replaces its name, even at either end of an identifier.
- A name such as `max_f32` that nothing declares is made from the generic `max_FLOAT`. See `_GENERICS`.
- A counted loop that is marked `// unrolled` is written out. wgpu adds a second counter to every loop, which keeps
  drivers from unrolling it, and so from holding an array in registers.
- `if FLAG {` on a line of its own keeps only the branch that a constant selects, as C++'s `if constexpr` does.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from opfuse.backends.base.plan import Variant

_FOLDER = Path(__file__).parent
_GENERICS = {"FLOAT": "f32|f64", "INT": "i32|i64", "ANY": r"\w+"}  # each placeholder, and what it stands for
_DECLARED = re.compile(r"^(?:@[^\n]*?\s)?(?:fn|const|alias|struct|var<[^>]*>) (\w+)", re.MULTILINE)
_DECLARATION = re.compile(r"(?:^//.*\n)*(?:^@compute.*\n)?^[^\s/}].*\n(?:^[ }].*\n|\n(?= ))*", re.MULTILINE)
_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!:)")
_COMMENT = re.compile(r"//.*")
_CONSTANT = re.compile(r"^const \w+ = (\d+|true|false)u?;", re.MULTILINE)
_UNROLLED = re.compile(r"( +)for \(var (\w+) = (\d+)u; \2 < (\w+); \2\+\+\) \{  // unrolled")
_VERBATIM = re.compile(r"^//\|(.*\n)", re.MULTILINE)
_BRANCH = re.compile(r"( +)if (!?)(\w+) \{")


def instance(**constants: object) -> str:
    """Returns a variant's constants as text."""
    spelled = {"True": "true", "False": "false"}
    return ", ".join(f"{name}={spelled.get(str(value), value)}" for name, value in constants.items())


@lru_cache(maxsize=256)
def declarations(text: str) -> Mapping[str, str]:
    """Splits WGSL into its top-level declarations, each with its comment. A later one replaces an earlier one."""
    found = ((_DECLARED.search(each), each) for each in _DECLARATION.findall(f"{text}\n"))
    return {name[1]: each for name, each in found if name}


@cache
def _declarations_in(folder: str, patterns: str) -> Mapping[str, str]:
    paths = (path for pattern in patterns.split() for path in sorted((_FOLDER / folder).glob(pattern)))
    return declarations("\n".join(path.read_text(encoding="utf-8") for path in paths))


def _replaced(text: str, names: Mapping[str, str]) -> str:
    for name, value in names.items():
        text = re.sub(rf"\b{name}(?=\b|_[a-z])|(?<=_){name}\b", value, text) if name in text else text
    return text


class _Linker:
    def __init__(self, scopes: Sequence[Mapping[str, str]], constants: str) -> None:
        given = dict(each.split("=") for each in constants.split(", ") if each)
        self._replacements = {name: value for name, value in given.items() if not re.match(r"\d|true|false", value)}
        defined = {
            name: f"const {name} = {value}{'u' * value.isdigit()};\n"
            for name, value in given.items()
            if name not in self._replacements
        }
        self._known = ChainMap(defined, *map(dict, scopes), dict(_declarations_in("device", "*.wgsl")))

    def _find(self, name: str) -> str | None:
        if name in self._known:
            return _replaced(self._known[name], self._replacements)
        stem, _, suffix = name.rpartition("_")
        for placeholder, types in _GENERICS.items():
            if (generic := self._known.get(f"{stem}_{placeholder}")) and re.fullmatch(types, suffix):
                return _replaced(generic, {placeholder: suffix, **self._replacements})
        return None

    def _value(self, name: str) -> str | None:
        found = _CONSTANT.search(self._find(name) or "")
        return found[1] if found else name.removesuffix("u") if name[0].isdigit() else None

    def _expanded(self, lines: Sequence[str]) -> Iterator[str]:
        """Yields the lines with loops unrolled and constant branches resolved. Indentation shows where blocks end."""
        remaining = iter(lines)

        def block(indent: str) -> tuple[list[str], str]:
            inside = []
            while not (line := next(remaining)).startswith(indent + "}"):
                inside.append(line)
            return list(self._expanded(inside)), line

        for line in remaining:
            if loop := _UNROLLED.fullmatch(line):
                indent, counter, first, bound = loop.groups()
                body, _ = block(indent)
                for turn in range(int(first), int(self._value(bound) or bound)):
                    yield from (indent + "{", f"{indent}  const {counter} = {turn}u;", *body, indent + "}")
            elif (branch := _BRANCH.fullmatch(line)) and (flag := self._value(branch[3])):
                then, end = block(branch[1])
                otherwise = block(branch[1])[0] if end.endswith("else {") else []
                yield from (each[2:] for each in (then if (flag == "true") != bool(branch[2]) else otherwise))
            else:
                yield line

    def link(self, roots: Sequence[str]) -> str:
        linked: dict[str, str] = {}

        def visit(name: str) -> None:
            if name not in linked and (text := self._find(name)) is not None:
                linked[name] = text = "\n".join(self._expanded(text.splitlines()))
                for used in dict.fromkeys(_IDENTIFIER.findall(_COMMENT.sub("", text))):
                    visit(used)

        for root in roots:
            visit(root)
        short = [text for text in linked.values() if not re.search(r"^fn ", text, re.MULTILINE)]
        return "\n\n".join(["\n".join(short), *(text for text in linked.values() if text not in short)]) + "\n"


def verbatim(text: str) -> str:
    """Marks a plug-in's code, which `link` leaves as it is and puts first, so that errors give its own line numbers."""
    return "".join(f"//|{line}\n" for line in text.splitlines())


def link(variant: Variant) -> str:
    """Returns the variant's whole module."""
    own, kept = declarations(variant.source), "".join(_VERBATIM.findall(variant.source))
    roots = ["main", *(name for name in _IDENTIFIER.findall(kept) if name in own)]
    return kept + _Linker([own, _declarations_in("kernels", variant.header)], variant.instance).link(roots)


def _with_library(source: str) -> str:
    own = declarations(source)
    return _COMMENT.sub("", _Linker([own], "").link(list(own)))


@lru_cache(maxsize=1024)
def wide_types(source: str) -> frozenset[str]:
    """Returns those of i64 and f64 that a source needs, directly or through what it calls."""
    return frozenset(name.replace("u", "i") for name in re.findall(r"\b[iuf]64\b", _with_library(source)))


@lru_cache(maxsize=1024)
def statement_count(source: str) -> int:
    """Returns the length of a source, with the functions that it calls."""
    return _with_library(source).count(";")
