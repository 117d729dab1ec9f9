"""Joins variants and the headers that they need into one self-contained CUDA source."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path

from opfuse.backends.base.plan import Given, Variant
from opfuse.backends.cuda.params import Struct

_INCLUDE = re.compile(r'^#include "([\w/]+\.cuh)"\n', re.MULTILINE)
_INCLUDE_FIELDS = re.compile(r'^#include "([\w/]+)\.py:(\w+)"\n', re.MULTILINE)  # see params.py


def _declarations(include: re.Match[str]) -> str:
    struct: type[Struct] = getattr(import_module(f"{__package__}.{include[1].replace('/', '.')}"), include[2])
    return struct.declarations()


@cache
def _header(name: str) -> str:
    """Returns the header's text, with the fields of its parameter structs written out."""
    return _INCLUDE_FIELDS.sub(_declarations, (Path(__file__).parent / name).read_text(encoding="utf-8"))


def _add_header(name: str, texts: dict[str, str]) -> None:
    if name not in texts:
        for needed in _INCLUDE.findall(_header(name)):
            _add_header(needed, texts)
        texts[name] = f"// ---- {name} ----\n" + _INCLUDE.sub("", _header(name)).replace("#pragma once\n", "")


def _entry(variant: Variant, name: str) -> str:
    """Returns the variant's generated source and its entry point, with checks that the launch matches the kernel."""
    kernel = variant.instance
    if variant.built_in:
        words = (f"GIVEN + {each.position}" if isinstance(each, Given) else str(each) for each in variant.built_in)
        kernel = f"Specialised<{kernel}, {', '.join(words)}>"
    lines = [
        f"// ---- {name} ----",
        f"namespace {name}_parts {{",
        _INCLUDE.sub("", variant.source),
        f"using Kernel = {kernel};",
    ]
    lines.append(f"static_assert(Kernel::THREADS == {variant.threads});")
    if variant.shared_bytes:
        lines.append(f"static_assert(Kernel::SHARED_BYTES <= {variant.shared_bytes});")
    lines += ["}", f"OPFUSE_KERNEL({name}, {name}_parts::Kernel, {variant.param_bytes})\n"]
    return "\n".join(line for line in lines if line)


def assemble(variants: Iterable[Variant]) -> str:
    """Returns one source that defines a kernel for each distinct variant. Kernels of one name get suffixes."""
    headers: dict[str, str] = {}
    entries: dict[str, str] = {}
    for variant in dict.fromkeys(variants):
        for header in (variant.header, *_INCLUDE.findall(variant.source)):
            _add_header(header, headers)
        if variant.built_in:
            _add_header("device/specialised.cuh", headers)
        name = variant.name
        while name in entries:
            name = f"{variant.name}_{len(entries)}" if name == variant.name else f"{name}_"
        entries[name] = _entry(variant, name)
    return "\n".join([*headers.values(), *entries.values()])
