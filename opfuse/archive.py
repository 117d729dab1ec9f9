"""The file of a saved program: a zip archive of text, JSON and raw bytes. docs/saving.md gives the format."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import IO, Any, TypeVar

import numpy as np

from opfuse.backends.base.backend import Options
from opfuse.compiled import BUILD_ID, Compiled
from opfuse.recipe import Recipe
from opfuse.runtime.arrays import Argument
from opfuse.support.elements import ELEMENTS, Array, Element
from opfuse.support.errors import OpfuseError, Source
from opfuse.support.plugins import EXTENSIONS
from opfuse.support.version import VERSION

FORMAT = 1
_MANIFEST, _PROGRAM, _COMPILED, _BINARIES = "manifest.json", "program.mlir", "compiled.jsonl", "binaries/"
_CHUNK = 1 << 22
# What zipfile raises for a damaged header or member.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError, OverflowError)

_Field = TypeVar("_Field")


@dataclass(frozen=True)
class Saved:
    recipe: Recipe
    target: str  # as it was asked for, such as "auto"
    options: Options
    binaries: Mapping[str, bytes]


def write(file: IO[bytes], saved: Saved, compiled: Compiled, constants: Mapping[str, Argument]) -> None:
    recipe, encoded = saved.recipe, None if EXTENSIONS else compiled.encoded  # a plug-in may have changed by then
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, contents: bytes | str) -> str:
            archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED, compresslevel=1)
            return name

        manifest = {
            "format": FORMAT,
            "release": VERSION,
            "entry": recipe.entry,
            "target": saved.target,
            "options": {name: bool(value) for name, value in asdict(saved.options).items()},
            "checked": bool(recipe.checked),
            "pipeline": recipe.passes,
            "pipeline_target": recipe.passes_target,
            "rules": [add(f"rules/{at}.rules", each.text) for at, each in enumerate(recipe.rules)],
            "constants": {
                name: _write_constant(archive, f"constants/{at}.bin", value)
                for at, (name, value) in enumerate(constants.items())
            },
            "build": encoded and BUILD_ID,
            "binaries": [add(_BINARIES + name, contents) for name, contents in sorted(saved.binaries.items())],
        }
        add(_PROGRAM, recipe.text())
        if encoded:
            add(_COMPILED, encoded)
        add(_MANIFEST, json.dumps(manifest, indent=1))


def _write_constant(archive: zipfile.ZipFile, member: str, constant: Argument) -> Any:
    if isinstance(constant, int):
        return constant
    assert isinstance(constant.element, Element)
    array = constant.framework.to_host(constant.array).astype(constant.element.dtype, copy=False)
    with archive.open(zipfile.ZipInfo(member), "w", force_zip64=True) as stream:
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return {"element": constant.element.name, "shape": constant.shape, "file": member}


def read(file: IO[bytes], name: str) -> Saved:
    """Reads a saved program. Every member has a checksum, so damage is an error. `name` is for messages."""
    try:
        with zipfile.ZipFile(file) as archive:
            return _read(archive, name)
    except (*_DAMAGE, KeyError, ValueError) as error:
        reason = error.args[0] if isinstance(error, KeyError) else str(error) or "it ends too soon"
        raise OpfuseError(f"{name} is damaged, or is not a saved opfuse program: {reason}") from None


def _read(archive: zipfile.ZipFile, name: str) -> Saved:
    manifest = json.loads(archive.read(_MANIFEST))
    if (format := _field(manifest, "format", int)) != FORMAT:
        release = manifest.get("release")
        raise OpfuseError(f"{name} has format {format}, from opfuse {release}, and this release reads format {FORMAT}")

    def source(member: str) -> Source:
        return Source.decode(f"{name}/{member}", archive.read(member))

    constants = {key: _read_constant(archive, each) for key, each in _field(manifest, "constants", dict).items()}
    passes, rules = _texts(manifest, "pipeline"), list(map(source, _texts(manifest, "rules")))
    entry, checked = _field(manifest, "entry", str), _field(manifest, "checked", bool)
    recipe = Recipe(source(_PROGRAM), entry, passes, rules, checked, constants)
    recipe.passes_target = manifest.get("pipeline_target") and _field(manifest, "pipeline_target", str)
    recipe.shipped = archive.read(_COMPILED) if manifest.get("build") == BUILD_ID else None
    given = _field(manifest, "options", dict)
    options = Options(**{each.name: _field(given, each.name, bool) for each in fields(Options) if each.name in given})
    binaries = {member.removeprefix(_BINARIES): archive.read(member) for member in _texts(manifest, "binaries")}
    return Saved(recipe, _field(manifest, "target", str), options, binaries)


def _read_constant(archive: zipfile.ZipFile, described: Any) -> Array | int:
    if type(described) is int:
        return described
    element, shape = _field(described, "element", str), _field(described, "shape", list)
    of, member = next((each for each in ELEMENTS if each.name == element), None), _field(described, "file", str)
    is_shape = all(type(size) is int and size >= 0 for size in shape)
    if of is None or not is_shape or math.prod(shape) * of.dtype.itemsize != archive.getinfo(member).file_size:
        raise ValueError(f"{member} does not hold {element} elements of shape {shape}")
    array = np.empty(shape, of.dtype)
    memory = array.reshape(-1).view(np.uint8)
    with archive.open(member) as stream:
        for start in range(0, len(memory), _CHUNK):
            memory[start : start + _CHUNK] = np.frombuffer(stream.read(_CHUNK), np.uint8)
    return array


def _field(holder: Any, key: str, kind: type[_Field]) -> _Field:
    if not isinstance(holder, dict) or type(value := holder.get(key)) is not kind:
        raise ValueError(f"expected {_MANIFEST} to have '{key}', of type {kind.__name__}")
    return value


def _texts(holder: Any, key: str) -> list[str]:
    if not all(isinstance(each, str) for each in _field(holder, key, list)):
        raise ValueError(f"expected '{key}' in {_MANIFEST} to list strings")
    return list(holder[key])
