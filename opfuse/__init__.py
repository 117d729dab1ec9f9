"""opfuse: an MLIR-style rewrite compiler that fuses tensor programs into GPU kernels."""

from opfuse import extend
from opfuse.frontends import from_jax, from_torch
from opfuse.pipeline import Pipeline
from opfuse.program import Program, compile
from opfuse.support.errors import OpfuseError
from opfuse.support.version import VERSION as __version__
from opfuse.text.parser import load, parse

__all__ = [
    "OpfuseError",
    "Pipeline",
    "Program",
    "__version__",
    "compile",
    "extend",
    "from_jax",
    "from_torch",
    "load",
    "parse",
]
