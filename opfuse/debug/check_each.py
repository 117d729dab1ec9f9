"""Interprets the program after every rewrite and pass, to name the first that changes a value."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.debug.instruments import Instrument
from opfuse.dialects import launch
from opfuse.dialects.locations import location
from opfuse.passes.general.inline import Inline
from opfuse.passes.importing.import_stablehlo import ImportStablehlo
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, defaults_in, make_arguments
from opfuse.reference.interpreter import interpret
from opfuse.rules.driver import Event
from opfuse.runtime.signature import Signature
from opfuse.support.elements import Array
from opfuse.support.errors import Location, OpfuseError
from opfuse.text.module import copy_of, functions, is_foreign, make_context, source_of
from opfuse.text.verify import verify

_OPEN_SIZES = (5, 3)  # each `?`, in the two sets of inputs
_MAY_CLEAR_NAN = ("spelled_out_attention",)  # the dialect lets a fully masked row become zeros


def _check_sizes(function: func.FuncOp, arguments: Sequence[Any]) -> None:
    Signature(function).check_sizes([each if isinstance(each, int) else each.shape for each in arguments])


def exact_results(function: func.FuncOp, arguments: Sequence[Any]) -> list[Array]:
    """Raises if the arguments' sizes do not suit the function."""
    _check_sizes(function, arguments)
    return interpret(function, arguments, exact=True)


def _runnable(module: ModuleOp) -> dict[str, func.FuncOp]:
    """The functions by name. Sizes can be followed only in `opf`, and not into a call, so they may be of a copy."""
    if launch.VERSION_STAMP in module.attributes:
        return {}
    if any(is_foreign(op) or isinstance(op, func.CallOp) for each in functions(module) for op in each.body.ops):
        module = copy_of(module)
        for each in (ImportStablehlo(), Inline()):
            each.apply(make_context(), module)
    return {function.sym_name.data: function for function in functions(module)}


@dataclass
class _Run:
    arguments: list[Any]
    results: list[Array]


class CheckEach(Instrument):
    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        runnable = _runnable(module)
        self._tolerances = {name: tolerance_of(function) for name, function in runnable.items()}
        self._runs = {name: self._first_runs(function) for name, function in runnable.items()}

    def _first_runs(self, function: func.FuncOp) -> list[_Run]:
        given = defaults_in(source_of(self._module), function, strict=len(functions(self._module)) == 1)
        sets = [make_arguments(function, given, seed, size) for seed, size in enumerate(_OPEN_SIZES)]
        try:
            for arguments in sets:
                _check_sizes(function, arguments)
        except OpfuseError as error:
            example = f"// input: {next(iter(argument_names(function)), 'x')}=8x16"
            message = f"found no inputs to check with ({error.message}); give sizes in a comment, as {example}"
            raise OpfuseError(message, error.location) from None
        return [_Run(arguments, interpret(function, arguments, exact=True)) for arguments in sets]

    def applied(self, event: Event) -> None:
        culprit = f"the rule '{event.rule.name}' ({event.rule.place})"
        with _blaming(culprit, event.place):
            verify(self._module)
        for function in _runnable(self._module).values():
            if function is event.function or function.parent_op() is not self._module:  # a copy may have called it
                self._check(function, culprit, event.place, may_clear_nan=event.rule.name in _MAY_CLEAR_NAN)

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        culprit = f"the pass '{each.name}'"
        with _blaming(culprit, None):
            verify(module)
        for function in _runnable(module).values():
            self._check(function, culprit, location(function))

    def _check(self, function: func.FuncOp, culprit: str, place: Location | None, may_clear_nan: bool = False) -> None:
        name = function.sym_name.data
        for run in self._runs.get(name, []):
            if (len(function.args), len(function.function_type.outputs)) != (len(run.arguments), len(run.results)):
                raise OpfuseError(f"{culprit} changed the number of arguments or results of @{name}", place)
            with _blaming(culprit, place):
                before, after = run.results, exact_results(function, run.arguments)
            if may_clear_nan:
                before = [np.where(old != old, new, old) for old, new in zip(before, after, strict=True)]
            if mismatch := compare(after, before, self._tolerances[name]).mismatch:
                raise OpfuseError(f"{culprit} changed a value: {mismatch}", place)
            run.results = after


@contextmanager
def _blaming(culprit: str, place: Location | None) -> Iterator[None]:
    try:
        yield
    except OpfuseError as error:
        raise OpfuseError(f"{culprit} broke the program: {error.message}", place or error.location) from None
