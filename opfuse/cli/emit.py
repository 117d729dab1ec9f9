"""The forms that opfuse-opt can write a module in."""

import sys
from collections.abc import Callable

from opfuse.backends.registry import BACKENDS
from opfuse.support.errors import OpfuseError
from opfuse.text.dot import to_dot
from opfuse.text.graph import graph_of
from opfuse.text.module import Module, functions, lowered_target
from opfuse.text.svg import to_svg


def forms() -> list[str]:
    return ["mlir", "dot", "svg", *(form for backend in BACKENDS for form in backend.emit_forms)]


def emit(module: Module, form: str, show: Callable[[Module], str]) -> bytes:
    if form == "mlir":
        return f"{show(module)}\n".encode()
    if form in ("dot", "svg"):
        return (to_dot if form == "dot" else to_svg)(graph_of(functions(module))).encode()
    backend, target = next(each for each in BACKENDS if form in each.emit_forms), lowered_target(module)
    if target is None or target not in backend.targets:
        raise OpfuseError(f"--emit {form} needs a lowered program: add -p to-{backend.name.lower()}")
    return backend.emit(module, target, form, lambda line: print(f"warning: {line}", file=sys.stderr))
