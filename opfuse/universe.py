"""Registers the dialects and passes with xDSL's tools, such as xdsl-opt, through the entry point xdsl.universe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect
from xdsl.passes import ModulePass
from xdsl.universe import XDSL_UNIVERSE, Universe

from opfuse.dialects.kernel import KERNEL
from opfuse.dialects.launch import LAUNCH
from opfuse.dialects.opf import OPF
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import Pipeline


@dataclass(frozen=True)
class _NamedPipeline(ModulePass):
    """Runs the opfuse pipeline that has this pass's name, such as to-kernels, as a single xDSL pass."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Pipeline(self.name).run(op)


def _renamed(name: str, base: type[ModulePass]) -> type[ModulePass]:
    """Returns a subclass of the pass with another name. It keeps the module, by which a pass finds its .rules files."""
    return type(base.__name__, (base,), {"name": name, "__doc__": base.__doc__, "__module__": base.__module__})


def _factory(dialect: Dialect) -> Callable[[], Dialect]:
    """Wraps a dialect in a function, since xDSL loads dialects on demand."""
    return lambda: dialect


# A pass whose name xDSL already uses, such as cse, gets the prefix opf-.
_passes = {f"opf-{name}" if name in XDSL_UNIVERSE.all_passes else name: each for name, each in PASSES.items()}

UNIVERSE = Universe(
    all_dialects={dialect.name: _factory(dialect) for dialect in (OPF, KERNEL, LAUNCH)},
    all_passes={
        name: partial(_renamed, name, base)
        for name, base in (_passes | dict.fromkeys(PIPELINES, _NamedPipeline)).items()
    },
)
