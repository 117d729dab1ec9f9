"""Saves each program that torch.compile hands over, if OPFUSE_DUMP_DIR names a folder."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opfuse.dialects.values import is_index, static_shape
from opfuse.reference.inputs import argument_names
from opfuse.support.errors import OpfuseError
from opfuse.support.files import replace_file
from opfuse.text.module import Module, functions, to_text

_Program = Callable[..., Sequence[Any]]


def _save(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(str(path), text.encode())
    except OSError as error:
        raise OpfuseError(f"cannot write {path}, for OPFUSE_DUMP_DIR: {error.strerror}") from None


def saving(compile: Callable[..., _Program]) -> Callable[..., _Program]:
    """Wraps a function that compiles a module, so that it first saves the module if it is asked to."""
    if not (folder := os.environ.get("OPFUSE_DUMP_DIR")):
        return compile

    def save_and_compile(module: Module, *rest: Any) -> _Program:
        record_sizes, program = _dump(module, folder), compile(module, *rest)

        def opfuse_program(*arguments: Any) -> Sequence[Any]:
            record_sizes([None, *arguments])  # the first argument only names the device
            return program(*arguments)

        return opfuse_program

    return save_and_compile


def dumping(module: Module) -> Callable[[Sequence[Any]], None]:
    """Saves the module if it is asked to, and returns a function to call with each call's arguments."""
    return _dump(module, folder) if (folder := os.environ.get("OPFUSE_DUMP_DIR")) else lambda _: None


def _dump(module: Module, folder: str) -> Callable[[Sequence[Any]], None]:
    """Saves the program, and returns a function that adds a call's sizes to the file.

    The file is named after its contents, so that processes and runs may share the folder.
    """
    text, (function,) = f"{to_text(module, locations=True)}\n", functions(module)
    path = Path(folder) / f"program-{hashlib.sha256(text.encode()).hexdigest()[:12]}.mlir"
    _save(path, text)
    named = enumerate(zip(argument_names(function), function.args, strict=True))
    dynamic = {number: name for number, (name, each) in named if is_index(each) or None in static_shape(each)}
    saved = [""]

    def record_sizes(arguments: Sequence[Any]) -> None:
        """Runs before each call, so that after a crash the file has the sizes that caused it."""
        sizes = {name: getattr(arguments[number], "shape", [arguments[number]]) for number, name in dynamic.items()}
        comments = "".join(f"// input: {name}={'x'.join(map(str, shape))}\n" for name, shape in sizes.items())
        if comments != saved[0]:
            _save(path, comments + text)
            saved[0] = comments

    return record_sizes
