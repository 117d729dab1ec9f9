"""Interprets the program after every rewrite and pass, to name the first that changes a value."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from textwrap import shorten
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.debug.extreme_inputs import Inputs, extreme_inputs
from opfuse.debug.instruments import Instrument
from opfuse.debug.range_check import Baseline, is_float, may_drop_nan, raised_ops
from opfuse.dialects import launch
from opfuse.dialects.locations import location
from opfuse.passes.general.inline import Inline
from opfuse.passes.importing.import_linalg import ImportLinalg
from opfuse.passes.importing.import_stablehlo import ImportStablehlo
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import Given, argument_names, defaults_in, make_arguments
from opfuse.reference.interpreter import interpret
from opfuse.rules.driver import Event
from opfuse.runtime.signature import Signature
from opfuse.support.elements import Array
from opfuse.support.errors import Location, OpfuseError
from opfuse.text.foreign import expect_runnable, is_foreign
from opfuse.text.module import copy_of, functions, make_context, source_of
from opfuse.text.verify import verify

_DYNAMIC_SIZES = (5, 3)  # the size of each `?` in the two sets of ordinary inputs
# A function gets as many sets of extreme inputs as this many small ops pay for, within the limits below.
_EXTREME_BUDGET, _FEWEST_EXTREME, _MOST_EXTREME = 600, 3, 64


def _check_sizes(function: func.FuncOp, arguments: Sequence[Any]) -> None:
    Signature.of(function).check_sizes([each if isinstance(each, int) else each.shape for each in arguments])


def exact_results(function: func.FuncOp, arguments: Sequence[Any]) -> list[Array]:
    """Returns the function's results in f64. Raises OpfuseError if the arguments' sizes do not fit it."""
    _check_sizes(function, arguments)
    return interpret(function, arguments, exact=True)


def _runnable(module: ModuleOp) -> dict[str, func.FuncOp]:
    """Returns the functions that the interpreter can run, by name.

    Shape inference handles neither StableHLO nor calls, so a module with those is copied, imported and inlined.
    """
    if launch.VERSION_STAMP in module.attributes:
        return {}
    if any(is_foreign(op) or isinstance(op, func.CallOp) for each in functions(module) for op in each.body.ops):
        module = copy_of(module)
        for each in (ImportStablehlo(), ImportLinalg(), Inline()):
            each.apply(make_context(), module)
    return {function.sym_name.data: function for function in functions(module)}


class _FunctionCheck:
    """The inputs for one function, and the results that it must keep giving for them."""

    def __init__(self, function: func.FuncOp, given: Mapping[str, Given]) -> None:
        self._ordinary = [make_arguments(function, given, seed, size) for seed, size in enumerate(_DYNAMIC_SIZES)]
        names = argument_names(function)
        try:
            for arguments in self._ordinary:
                _check_sizes(function, arguments)
        except OpfuseError as error:
            example = f"// input: {next(iter(names), 'x')}=8x16"
            message = f"found no inputs to check with ({error.message}); give sizes in a comment, as {example}"
            raise OpfuseError(message, error.location) from None
        self._exact = [interpret(function, arguments, exact=True) for arguments in self._ordinary]
        self._tolerance = tolerance_of(function)
        self.arity = len(function.args), len(function.function_type.outputs)

        arguments = self._ordinary[-1]
        generated = [at for at, name in enumerate(names) if isinstance(given.get(name, ()), tuple)]
        varied = {at: names[at] for at in generated if is_float(arguments[at])}
        work = len(function.body.ops) * (1 + max(map(np.size, [0, *arguments, *self._exact[-1]])) / 2000)
        sets = min(max(int(_EXTREME_BUDGET / work), _FEWEST_EXTREME), _MOST_EXTREME)
        self._inputs = [Inputs(arguments), *islice(extreme_inputs(arguments, varied, seed=0), sets)]
        self._take_baselines(function)

    def _take_baselines(self, function: func.FuncOp) -> None:
        self._original = function.clone()
        self._baselines = [Baseline(self._original, inputs.arguments) for inputs in self._inputs]

    def fault_in(self, function: func.FuncOp) -> str | None:
        """Returns how the function's results have changed, or None if they have not."""
        had, has = raised_ops(self._original), raised_ops(function)
        for number, arguments in enumerate(self._ordinary):
            before, after = self._exact[number], exact_results(function, arguments)
            if may_drop_nan(has - had):
                before = without_nan(before, after)
            if mismatch := compare(after, before, self._tolerance).mismatch:
                return mismatch
            self._exact[number] = after
        for inputs, baseline in zip(self._inputs, self._baselines, strict=True):
            if fault := baseline.fault_in(function):
                return f"{fault}, with {shorten(inputs.description, 200)}" if inputs.description else fault
        if has != had:
            self._take_baselines(function)  # what a raised op may change is allowed to that rewrite alone
        return None


class CheckEach(Instrument):
    """Raises OpfuseError at the first rewrite or pass that changes a result, and names it."""

    def __init__(self, module: ModuleOp) -> None:
        expect_runnable(module)
        self._module = module
        strict = len(functions(module)) == 1
        self._checks = {
            name: _FunctionCheck(function, defaults_in(source_of(module), function, strict))
            for name, function in _runnable(module).items()
        }

    def applied(self, event: Event) -> None:
        culprit = f"the rule '{event.rule.name}' ({event.rule.place})"
        with _blaming(culprit, event.place):
            verify(self._module)
        for function in _runnable(self._module).values():
            # A function of an inlined copy may contain the one that was rewritten.
            if function is event.function or function.parent_op() is not self._module:
                self._check(function, culprit, event.place)

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        culprit = f"the pass '{each.name}'"
        with _blaming(culprit, None):
            verify(module)
        for function in _runnable(module).values():
            self._check(function, culprit, location(function))

    def _check(self, function: func.FuncOp, culprit: str, place: Location | None) -> None:
        name = function.sym_name.data
        if (check := self._checks.get(name)) is None:
            return
        if (len(function.args), len(function.function_type.outputs)) != check.arity:
            raise OpfuseError(f"{culprit} changed the number of arguments or results of @{name}", place)
        with _blaming(culprit, place):
            fault = check.fault_in(function)
        if fault:
            raise OpfuseError(f"{culprit} changed a value: {fault}", place)


def without_nan(before: Sequence[Array], after: Sequence[Array]) -> list[Array]:
    """Returns the results `before`, with each NaN replaced by the element of `after` at its place."""
    pairs = zip(before, after, strict=True)
    return [np.where(old != old, new, old) if np.shape(old) == np.shape(new) else old for old, new in pairs]


@contextmanager
def _blaming(culprit: str, place: Location | None) -> Iterator[None]:
    """Rewords an OpfuseError from the block to name the rule or pass that caused it."""
    try:
        yield
    except OpfuseError as error:
        raise OpfuseError(f"{culprit} broke the program: {error.message}", place or error.location) from None
