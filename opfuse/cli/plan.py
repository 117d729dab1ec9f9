"""opfuse-opt --emit plan: what one call would launch."""

import argparse

import numpy as np

from opfuse.backends.base.backend import EntryPoint, Options
from opfuse.backends.base.plan_text import plan_lines, tensor_text
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.registry import backend_for
from opfuse.compilation import Compilation
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import element, is_index
from opfuse.reference.inputs import defaults_in, parse_input, solve_sizes
from opfuse.text.module import Module, functions, lowered_target


class PlannedCall:
    """Prepares the module as `compile` does, and reads the inputs as opfuse-run does. Create it before the passes."""

    def __init__(self, module: Module, options: argparse.Namespace) -> None:
        is_alone = len(functions(module)) == 1
        self._options, self._compilation = options, Compilation(module, options.entry)
        function, signature = self._compilation.function, self._compilation.signature
        given = defaults_in(module.source, function, strict=is_alone)
        given |= dict(parse_input(text, function) for text in options.input)
        shapes = Shapes.of_function(function)
        evaluate = solve_sizes(function, shapes, given)
        self._sizes: list[tuple[int, ...] | int] = []  # no array is made, so they may be far larger than memory
        for name, argument in zip(signature.names, function.args, strict=True):
            value = given.get(name, tuple(map(evaluate, shapes[argument])))
            shape = value if isinstance(value, tuple) else np.shape(value)
            self._sizes.append(evaluate(shapes.size(argument)) if is_index(argument) else shape)
        signature.check_sizes(self._sizes)

    def text(self) -> str:
        """Finishes lowering whatever the passes have left, and returns the plan."""
        target = lowered_target(self._compilation.module) or self._options.target
        compilation, options = self._compilation, Options(tf32=self._options.tf32)
        (function,) = functions(compilation.lower(target))
        entry = EntryPoint(function, target, compilation.signature, compilation.donations, options, lambda _: None)
        layouts = [each if isinstance(each, int) else Layout(each, contiguous_strides(each)) for each in self._sizes]
        plan, names = backend_for(target).plan(entry, layouts), entry.signature.names
        lines = [f"plan @{entry.function.sym_name.data} target={target} multiprocessors={plan.device.multiprocessors}"]
        for name, argument, sizes in zip(names, entry.function.args, self._sizes, strict=True):
            shown = f"index = {sizes}" if isinstance(sizes, int) else tensor_text(sizes, element(argument))
            lines.append(f"argument %{name}: {shown}{' donated' * (argument.index in entry.donations.values())}")
        return "".join(f"{line}\n" for line in [*lines, *plan_lines(plan, names)])
