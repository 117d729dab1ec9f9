"""The forms that opfuse-opt can write a module in."""

import sys

from xdsl.dialects.builtin import StringAttr

from opfuse.cuda.assemble import assemble
from opfuse.cuda.plan import Machine
from opfuse.cuda.planner import Planner
from opfuse.dialects import launch
from opfuse.runtime.nvrtc import compile_source
from opfuse.support.errors import OpfuseError
from opfuse.text.module import Module, functions, to_text

FORMS = ("mlir", "cuda", "ptx", "cubin")


def emit(module: Module, form: str, generic: bool = False) -> bytes:
    if form == "mlir":
        return f"{to_text(module, generic)}\n".encode()
    target = module.attributes.get(launch.TARGET_STAMP)
    if not isinstance(target, StringAttr):
        raise OpfuseError(f"--emit {form} needs a lowered program: add -p to-cuda")
    plans = [Planner(function).main_plan(Machine(target.data)) for function in functions(module)]
    source = assemble(each.variant for plan in plans for each in plan.launches)
    if form == "cuda":
        return source.encode()
    binary = compile_source(source, target.data, form)
    for line in binary.slowdowns():
        print(f"warning: {line}", file=sys.stderr)
    return binary.contents
