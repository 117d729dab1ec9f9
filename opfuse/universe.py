"""Offers the dialects and passes to xDSL's own tools, such as xdsl-opt."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import XDSL_UNIVERSE, Universe

from opfuse.dialects.kernel import KERNEL
from opfuse.dialects.launch import LAUNCH
from opfuse.dialects.opf import OPF
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import Pipeline


@dataclass(frozen=True)
class _NamedPipeline(ModulePass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Pipeline(self.name).run(op)


def _renamed(name: str, base: type[ModulePass]) -> type[ModulePass]:
    return type(base.__name__, (base,), {"name": name, "__doc__": base.__doc__})


def _constant(value: Any) -> Any:
    return lambda: value


_passes = {f"opf-{name}" if name in XDSL_UNIVERSE.all_passes else name: each for name, each in PASSES.items()}

UNIVERSE = Universe(
    all_dialects={dialect.name: _constant(dialect) for dialect in (OPF, KERNEL, LAUNCH)},
    all_passes={
        name: partial(_renamed, name, base)
        for name, base in (_passes | dict.fromkeys(PIPELINES, _NamedPipeline)).items()
    },
)
