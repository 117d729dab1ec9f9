"""Checks a call against a function's parameters, before anything runs."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from xdsl.dialects import func

from opfuse.dialects.donation import is_donated
from opfuse.dialects.locations import location
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Evaluator, Symbol
from opfuse.dialects.values import element, is_index, static_shape
from opfuse.reference.inputs import argument_names, from_python
from opfuse.runtime.arrays import Held, hold
from opfuse.support.errors import OpfuseError, counted, did_you_mean


class Signature:
    def __init__(self, function: func.FuncOp) -> None:
        self._title, self._place = f"@{function.sym_name.data}", location(function)
        self._parameters = function.args
        self._elements = [None if is_index(argument) else element(argument) for argument in function.args]
        self._shapes = [static_shape(argument) for argument in function.args]
        self._donated = [argument.index for argument in function.args if is_donated(argument)]
        self._requirements = Shapes.of_function(function).requirements
        self.names = argument_names(function)

    def arrange(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """The arguments in the parameters' order."""
        if not named and len(positional) == len(self.names):
            return positional
        takes = f"{self._title} takes {counted(len(self.names), 'argument')} ({', '.join(self.names)})"
        if len(positional) > len(self.names):
            raise self._error(f"{takes}, got {len(positional)}")
        given = dict(zip(self.names, positional, strict=False))
        for name in named:
            if name not in self.names:
                raise self._error(f"{self._title} has no argument '{name}'{did_you_mean(name, self.names)}")
            if name in given:
                raise self._error(f"the argument '{name}' is given twice")
        if missing := [name for name in self.names if name not in given and name not in named]:
            raise self._error(f"{takes}; missing {', '.join(repr(name) for name in missing)}")
        return [given[name] if name in given else named[name] for name in self.names]

    def hold_all(self, arguments: Sequence[Any]) -> list[Held | int]:
        """Checks kinds and element types. Sizes are for `check_sizes`."""
        all_held: list[Held | int] = []
        for name, wanted, argument in zip(self.names, self._elements, arguments, strict=True):
            if wanted is None:
                if not isinstance(argument, Integral) or not -(2**63) <= int(argument) < 2**63:
                    raise self._error(f"expected the argument '{name}' to be a 64-bit int, got {argument!r:.40}")
                all_held.append(int(argument))
                continue
            held = hold(argument)
            if held is None and isinstance(argument, list | tuple | int | float):
                held = hold(from_python(argument, wanted, name))
            if held is None:
                raise self._error(f"expected the argument '{name}' to be an array, got {type(argument).__name__}")
            if held.element is not wanted:
                raise self._error(f"expected the argument '{name}' to have {wanted} elements, got {held.element}")
            all_held.append(held)
        for number in self._donated:
            donated = all_held[number]
            if isinstance(donated, Held) and not donated.framework.is_writable(donated):
                raise self._error(f"the argument '{self.names[number]}' is donated, so it must be writable")
        return all_held

    def check_sizes(self, arguments: Sequence[tuple[int, ...] | int]) -> None:
        """Takes each tensor's shape, and each index."""
        sizes: dict[Symbol, int] = {}
        for name, parameter, declared, given in zip(self.names, self._parameters, self._shapes, arguments, strict=True):
            if isinstance(given, int):
                sizes[Symbol(parameter)] = given
                continue
            if given == declared:
                continue
            if len(given) != len(declared) or any(a not in (None, b) for a, b in zip(declared, given, strict=True)):
                raise self._error(f"expected the argument '{name}' to be {parameter.type}, got shape {list(given)}")
            sizes |= {Symbol(parameter, axis): size for axis, size in enumerate(given)}
        evaluate = Evaluator(sizes)
        for requirement in self._requirements:
            requirement.check(evaluate)

    def _error(self, message: str) -> OpfuseError:
        return OpfuseError(message, self._place)
