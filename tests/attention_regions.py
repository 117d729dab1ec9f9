"""Writes a kernel.attention whose regions are given as Python functions."""

from functools import partialmethod

import numpy as np

from opfuse.support.elements import element_of
from tests.programs import type_of


class Scalar:
    """A value in a region. Operators add ops to it, and a Python number takes the other operand's type."""

    def __init__(self, region, name, type):
        self.region, self.name, self.type = region, name, type

    def op(self, name, *others, attributes="", type=None):
        operands = [self, *(self.region.scalar(each, self.type) for each in others)]
        return self.region.add(f"opf.{name}", operands, type or self.type, attributes)

    def compare(self, predicate, other):
        return self.op("compare", other, attributes=f'{{predicate = "{predicate}"}}', type="i1")

    def to(self, type):
        return self.op("cast", type=type)

    def where(self, a, b):
        type = a.type if isinstance(a, Scalar) else b.type
        return self.region.add("opf.select", [self, *(self.region.scalar(each, type) for each in (a, b))], type)

    __add__, __sub__, __mul__ = partialmethod(op, "add"), partialmethod(op, "sub"), partialmethod(op, "mul")
    __truediv__ = __floordiv__ = partialmethod(op, "div")
    __mod__, __abs__, __neg__ = partialmethod(op, "rem"), partialmethod(op, "abs"), partialmethod(op, "neg")
    __and__, __or__, __invert__ = partialmethod(op, "and"), partialmethod(op, "or"), partialmethod(op, "not")
    __lt__, __le__, __eq__ = partialmethod(compare, "lt"), partialmethod(compare, "le"), partialmethod(compare, "eq")
    __gt__, __ge__, __ne__ = partialmethod(compare, "gt"), partialmethod(compare, "ge"), partialmethod(compare, "ne")


class Region:
    """What a region's function takes: the coordinates `b`, `h`, `q` and `k`, and ways to read arrays."""

    def __init__(self):
        self.lines, self.arguments, self.inputs = [], [], []
        self.b, self.h, self.q, self.k = (self.add("kernel.index", [], "i64", f"{{axis = {n}}}") for n in range(4))

    def add(self, op, operands, type, attributes=""):
        names, types = (", ".join(getattr(each, field) for each in operands) for field in ("name", "type"))
        return self._define(f"{op} {names} {attributes} : ({types}) -> {type}", type)

    def _define(self, text, type):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return Scalar(self, f"%v{len(self.lines) - 1}", type)

    def scalar(self, value, type):
        if isinstance(value, Scalar):
            return value
        number = f"{float(value):.17e}" if "f" in type else int(value)
        return self._define(f"arith.constant {number} : {type}", type)

    def argument(self, type):
        self.arguments.append(Scalar(self, f"%a{len(self.arguments)}", type))
        return self.arguments[-1]

    def read(self, array):
        """The element at the point, with broadcasting."""
        self.inputs.append(array)
        return self.argument(element_of(array).name)

    def load(self, array, *coordinates):
        self.inputs.append(array)
        whole = self.argument(f"tensor<{type_of(array)}>")
        return self.add("kernel.load", [whole, *coordinates], element_of(array).name)

    def text(self, name, result):
        arguments = ", ".join(f"{each.name}: {each.type}" for each in self.arguments)
        return "\n".join([f"{name}({arguments}) {{", *self.lines, f"kernel.yield {result.name} : {result.type}", "}"])


def _attribute(name, value):
    if value is True:
        return name
    return f"{name} = " + (
        f'"{value}"' if isinstance(value, str) else f"{value:.17e}" if type(value) is float else str(value)
    )


def attention(layout, q, k, v, *extras, score=None, mask=None, sinks=None, lse=True, **options):
    """Returns a program and its arguments. The regions are `score(at, score)` and `mask(at)`, for a `Region`."""
    arguments, regions = [q, k, v, *extras, *([] if sinks is None else [sinks])], []
    for name, function in (("score", score), ("mask", mask)):
        if function is not None:
            at = Region()
            given = [at.argument(element_of(q).compute.name)] if name == "score" else []
            regions.append(at.text(name, function(at, *given)))
            arguments += at.inputs
    options |= {"layout": layout, "sinks": sinks is not None}
    attributes = ", ".join(_attribute(name, value) for name, value in options.items() if value not in (None, False))
    names, types = [f"%x{n}" for n in range(len(arguments))], [f"tensor<{type_of(x)}>" for x in arguments]
    outputs = [((*q.shape[:-1], v.shape[-1]), q.dtype), (q.shape[:-1], np.float32)][: 1 + lse]
    outputs = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in outputs]
    results, result_types = ["%out", "%lse"][: 1 + lse], ", ".join(f"tensor<{type_of(x)}>" for x in outputs)
    text = [
        f"func.func @main({', '.join(map(': '.join, zip(names, types, strict=True)))}) -> ({result_types}) {{",
        f"{', '.join(results)} = kernel.attention {', '.join(names)} {{{attributes}}}",
        f": ({', '.join(types)}) -> ({result_types})",
        *regions,
        f"return {', '.join(results)} : {result_types}",
        "}",
    ]
    return "\n".join(text), arguments
