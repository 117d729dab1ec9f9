"""The forms that opfuse-opt can write a module in."""

import sys
from collections.abc import Callable

from xdsl.dialects.builtin import StringAttr

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda.assemble import assemble
from opfuse.backends.cuda.driver.nvrtc import compile_source
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.dialects import launch
from opfuse.support.errors import OpfuseError
from opfuse.text.dot import to_dot
from opfuse.text.graph import graph_of
from opfuse.text.module import Module, functions
from opfuse.text.svg import to_svg

FORMS = ("mlir", "dot", "svg", "cuda", "ptx", "cubin")


def emit(module: Module, form: str, show: Callable[[Module], str]) -> bytes:
    if form == "mlir":
        return f"{show(module)}\n".encode()
    if form in ("dot", "svg"):
        return (to_dot if form == "dot" else to_svg)(graph_of(functions(module))).encode()
    target = module.attributes.get(launch.TARGET_STAMP)
    if not isinstance(target, StringAttr):
        raise OpfuseError(f"--emit {form} needs a lowered program: add -p to-cuda")
    plans = [Planner(function, CUDA_KERNELS).main_plan(DeviceInfo(target.data)) for function in functions(module)]
    source = assemble(each.variant for plan in plans for each in plan.launches)
    if form == "cuda":
        return source.encode()
    binary = compile_source(source, target.data, form)
    for line in binary.slowdowns():
        print(f"warning: {line}", file=sys.stderr)
    return binary.contents
