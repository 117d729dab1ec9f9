"""Checks a call against a function's parameters, before anything runs."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region

from opfuse.dialects.donation import is_donated
from opfuse.dialects.locations import file_location, location
from opfuse.dialects.sizes import Symbol, fits_64_bits
from opfuse.dialects.values import element, is_index, static_shape
from opfuse.reference.inputs import argument_names, from_python, open_symbols
from opfuse.runtime.arrays import Argument, ArrayInfo, arrays_and_addresses, describe
from opfuse.runtime.footprints import Extents, Footprint, may_share_memory
from opfuse.runtime.size_checks import SizeChecks, gather_checks
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError, counted, did_you_mean
from opfuse.text.module import functions, name_exactly

_footprint = lru_cache(maxsize=1024)(Footprint)  # layers repeat, and a footprint remembers its bounds


class AddressCheck(NamedTuple):
    run: Callable[[Array], None]
    extents: Extents


class Signature:
    """A function's parameters, and the requirements that its ops place on their sizes."""

    @staticmethod
    def of(function: func.FuncOp) -> "Signature":
        """Returns a signature that later changes to the function leave as it is."""
        block = Block([func.ReturnOp()], arg_types=function.body.block.arg_types)
        for argument, original in zip(block.args, function.args, strict=True):
            name_exactly(argument, original.name_hint)
        name, types = function.sym_name.data, (block.arg_types, ())
        header = func.FuncOp(name, types, Region(block), arg_attrs=function.arg_attrs)
        header.location = file_location(place) if (place := location(function)) else header.location
        return Signature(ModuleOp([header]), gather_checks(function))

    def __init__(self, header: ModuleOp, checks: dict[str, Any]) -> None:
        """`header` holds the function with an empty body, and `checks` is from `gather_checks`."""
        self.header, self.gathered_checks, (function,) = header, checks, functions(header)
        self._title, self._place = f"@{function.sym_name.data}", location(function)
        self.parameters = function.args
        self._elements = [None if is_index(argument) else element(argument) for argument in function.args]
        self._shapes = [static_shape(argument) for argument in function.args]
        self._donated = [argument.index for argument in function.args if is_donated(argument)]
        self.size_checks = SizeChecks(checks, function.args)
        self._all_names = self.names = argument_names(function)
        self._constant_sizes: list[tuple[int, ...] | int] = []

    def bind(self, constants: Sequence[Any]) -> tuple["Signature", list[Argument]]:
        """Checks the values of the last arguments. Returns the signature of a call without them, and describes them."""
        first, bound = len(self.names) - len(constants), copy(self)
        described = [self.describe_one(number, each) for number, each in enumerate(constants, first)]
        bound.names, bound._elements = self.names[:first], self._elements[:first]
        bound._constant_sizes = [each if isinstance(each, int) else each.shape for each in described]
        for number, each in enumerate(described, first):
            if isinstance(each, ArrayInfo):
                self._check_shape(number, each.shape)
                if not each.address and 0 not in each.shape:
                    raise self._error(f"the argument '{self.names[number]}' has no memory")
        return bound, described

    def constant_symbols(self) -> dict[Symbol, int]:
        """Returns the sizes that the bound constants give."""
        pairs = zip(self.parameters[len(self.names) :], self._constant_sizes, strict=True)
        return {
            symbol: given if isinstance(given, int) else given[symbol.axis or 0]
            for parameter, given in pairs
            for symbol in open_symbols(parameter)
        }

    def arrange(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """Returns the arguments in the parameters' order."""
        if not named and len(positional) == len(self.names):
            return positional
        takes = f"{self._title} takes {counted(len(self.names), 'argument')} ({', '.join(self.names)})"
        if len(positional) > len(self.names):
            raise self._error(f"{takes}{' besides its constants' * bool(self._constant_sizes)}, got {len(positional)}")
        given = dict(zip(self.names, positional, strict=False))
        for name in named:
            if name in self._all_names[len(self.names) :]:
                raise self._error(f"the argument '{name}' is a constant, so a call cannot give it")
            if name not in self.names:
                raise self._error(f"{self._title} has no argument '{name}'{did_you_mean(name, self.names)}")
            if name in given:
                raise self._error(f"the argument '{name}' is given twice")
        if missing := [name for name in self.names if name not in given and name not in named]:
            raise self._error(f"{takes}; missing {', '.join(repr(name) for name in missing)}")
        return [given[name] if name in given else named[name] for name in self.names]

    def describe(self, arguments: Sequence[Any]) -> list[Argument]:
        """Returns a description of each argument, after checking its kind and element type. `check` does the rest."""
        described = [self.describe_one(number, each) for number, each in enumerate(arguments)]
        for number in self._donated:
            donated = described[number]
            if isinstance(donated, ArrayInfo) and not donated.is_writable:
                raise self._unwritable(number)
        return described

    def describe_one(self, number: int, argument: Any) -> Argument:
        name, wanted = self.names[number], self._elements[number]
        if wanted is None:
            if not isinstance(argument, Integral) or not fits_64_bits(int(argument)):
                raise self._error(f"expected the argument '{name}' to be a 64-bit int, got {argument!r:.40}")
            return int(argument)
        info = describe(argument)
        if info is None and isinstance(argument, list | tuple | int | float):
            info = describe(from_python(argument, wanted, name))
        if info is None:
            raise self._error(f"expected the argument '{name}' to be an array, got {type(argument).__name__}")
        if info.element is not wanted:
            raise self._error(f"expected the argument '{name}' to have {wanted} elements, got {info.element}")
        if info.device is not None and info.address % wanted.size:
            raise self._error(f"expected the argument '{name}' to start at a multiple of {wanted.size} bytes")
        return info

    def check(self, arguments: Sequence[Argument]) -> None:
        """Checks the arguments' memory and sizes. A back end that caches plans may call the two parts itself."""
        self.check_memory(arguments)
        self.check_sizes([each if isinstance(each, int) else each.shape for each in arguments])

    def check_memory(self, arguments: Sequence[Argument]) -> None:
        layouts = [each if isinstance(each, int) else (each.shape, each.strides) for each in arguments]
        self.address_check(layouts).run(np.array(arrays_and_addresses(arguments)[1], np.int64))

    def check_sizes(self, arguments: Sequence[tuple[int, ...] | int]) -> None:
        """Checks each tensor's shape and each index against the declared types, and against what the ops require."""
        sizes: dict[Symbol, int] = {}
        every = [*arguments, *self._constant_sizes]
        for parameter, declared, given in zip(self.parameters, self._shapes, every, strict=True):
            if isinstance(given, int):
                sizes[Symbol(parameter)] = given
                continue
            if given == declared:
                continue
            self._check_shape(parameter.index, given)
            sizes |= {Symbol(parameter, axis): size for axis, size in enumerate(given)}
        self.size_checks.check(sizes)

    def _check_shape(self, number: int, given: Sequence[int]) -> None:
        name, declared, type = self._all_names[number], self._shapes[number], self.parameters[number].type
        if len(given) != len(declared) or any(a not in (None, b) for a, b in zip(declared, given, strict=True)):
            raise self._error(f"expected the argument '{name}' to be {type}, got shape {list(given)}")

    def address_check(self, layouts: Sequence[Sequence[Any] | int]) -> "AddressCheck":
        """Returns the check of the addresses of tensors with these shapes and strides.

        Each must have memory, and a donated one must share none. Both lists have an entry for each index too.
        """
        footprints = {
            number: _footprint(layout[0], layout[1], of.size)
            for number, (layout, of) in enumerate(zip(layouts, self._elements, strict=True))
            if of is not None and not isinstance(layout, int) and 0 not in layout[0]
        }
        for number in self._donated:
            if number in footprints and footprints[number].may_overlap_itself:
                raise self._unwritable(number)
        extents = Extents(footprints, set(self._donated))
        return AddressCheck(partial(self._check_addresses, footprints, extents), extents)

    def _check_addresses(self, footprints: Mapping[int, Footprint], extents: Extents, addresses: Array) -> None:
        if not (own := addresses[extents.numbers]).all():  # such as a torch tensor whose storage was resized to 0
            raise self._error(f"the argument '{self.names[extents.numbers[own == 0][0]]}' has no memory")
        for donated, other in extents.overlapping(own):
            if may_share_memory(footprints[donated], footprints[other], int(addresses[other] - addresses[donated])):
                names = self.names[donated], self.names[other]
                raise self._error("the argument '{}' is donated, so it must share no memory with '{}'".format(*names))

    def _unwritable(self, number: int) -> OpfuseError:
        return self._error(f"the argument '{self.names[number]}' is donated, so it must be writable")

    def _error(self, message: str) -> OpfuseError:
        return OpfuseError(message, self._place)
