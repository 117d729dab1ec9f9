"""Interprets the program after every rewrite and pass, to name the first that changes a value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.dialects import launch
from opfuse.dialects.locations import location
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, defaults_in, make_arguments
from opfuse.reference.interpreter import interpret
from opfuse.rules.driver import Event
from opfuse.runtime.signature import Signature
from opfuse.support.elements import Array
from opfuse.support.errors import Location, OpfuseError
from opfuse.text.module import functions, source_of
from opfuse.text.verify import verify
from opfuse.toolkit.instruments import Instrument

_OPEN_SIZES = (5, 3)  # each `?`, in the two sets of inputs
_MAY_CLEAR_NAN = ("spelled_out_attention",)  # the dialect lets a fully masked row become zeros


def exact_results(function: func.FuncOp, arguments: Sequence[Any]) -> list[Array]:
    """Raises if the arguments' sizes do not suit the function."""
    Signature(function).check_sizes([each if isinstance(each, int) else each.shape for each in arguments])
    return interpret(function, arguments, exact=True)


class CheckEach(Instrument):
    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._tolerance = tolerance_of(module)
        self._runs: dict[str, list[tuple[list[Any], list[Array]]]] = {}  # by function: arguments and results
        for function in functions(module) if launch.VERSION_STAMP not in module.attributes else ():
            given = defaults_in(source_of(module), function, strict=len(functions(module)) == 1)
            sets = [make_arguments(function, given, seed, size) for seed, size in enumerate(_OPEN_SIZES)]
            try:
                self._runs[function.sym_name.data] = [(each, exact_results(function, each)) for each in sets]
            except OpfuseError as error:
                example = f"// input: {next(iter(argument_names(function)), 'x')}=8x16"
                message = f"found no inputs to check with ({error.message}); give sizes in a comment, as {example}"
                raise OpfuseError(message, error.location) from None

    def applied(self, event: Event) -> None:
        culprit = f"the rule '{event.rule.name}' ({event.rule.place})"
        self._check(event.function, culprit, event.place, may_clear_nan=event.rule.name in _MAY_CLEAR_NAN)

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        for function in functions(module) if launch.VERSION_STAMP not in module.attributes else ():
            self._check(function, f"the pass '{each.name}'", location(function))

    def _check(self, function: func.FuncOp, culprit: str, place: Location | None, may_clear_nan: bool = False) -> None:
        runs = self._runs.get(function.sym_name.data, [])
        for number, (arguments, before) in enumerate(runs):
            try:
                verify(self._module)
                after = exact_results(function, arguments)
            except OpfuseError as error:
                raise OpfuseError(f"{culprit} broke the program: {error.message}", place) from None
            if may_clear_nan:
                before = [np.where(old != old, new, old) for old, new in zip(before, after, strict=True)]
            if mismatch := compare(after, before, self._tolerance).mismatch:
                raise OpfuseError(f"{culprit} changed a value: {mismatch}", place)
            runs[number] = (arguments, after)
