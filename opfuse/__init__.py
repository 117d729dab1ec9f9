"""opfuse: an MLIR-style rewrite compiler that fuses tensor programs into GPU kernels.

The public names are imported on first use, so that the commands can handle Ctrl-C before the slow imports begin.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from opfuse.support.collector import collector_paused as _collector_paused
from opfuse.support.version import VERSION as __version__

__all__ = [
    "OpfuseError",
    "Pipeline",
    "Program",
    "__version__",
    "build",
    "compile",
    "extend",
    "from_jax",
    "from_torch",
    "load",
    "load_program",
    "parse",
    "to_webgpu",
]

_DEFINED_IN = {
    "OpfuseError": "support.errors",
    "Pipeline": "pipeline",
    "Program": "program",
    "compile": "program",
    "from_jax": "frontends",
    "from_torch": "frontends",
    "load": "text.parser",
    "load_program": "program",
    "parse": "text.parser",
    "to_webgpu": "backends.registry",
}
_SUBMODULES = ("dialects", "extend", "passes")

if TYPE_CHECKING:
    from opfuse import build, extend
    from opfuse import dialects as dialects
    from opfuse import passes as passes
    from opfuse.backends.registry import to_webgpu
    from opfuse.frontends import from_jax, from_torch
    from opfuse.pipeline import Pipeline
    from opfuse.program import Program, compile, load_program
    from opfuse.support.errors import OpfuseError
    from opfuse.text.parser import load, parse
else:

    def __getattr__(name: str) -> object:
        if name in _DEFINED_IN:
            with _collector_paused():
                globals()[name] = getattr(import_module(f"opfuse.{_DEFINED_IN[name]}"), name)
        elif name == "build":
            import_module("opfuse.build")
        elif name in _SUBMODULES:
            import_module("opfuse.extend")  # which imports the dialects and the passes
        else:
            raise AttributeError(f"module 'opfuse' has no attribute '{name}'")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_SUBMODULES})
