"""A hypothesis strategy for well-typed programs over the whole dialect, with arguments that fit them.

It leans toward what breaks fusion: shared values, diamonds, equal sizes, broadcasts, `?`, 0 and 1, NaN and infinities.
Each op is evaluated as it is added, so the sizes behind every `?` are known, and the next op can be made to fit.
"""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies
from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import DictionaryAttr, IndexType, ModuleOp
from xdsl.ir import Block, Region
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects import opf
from opfuse.dialects.base import Op, to_attribute, to_attributes
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Evaluator, Symbol
from opfuse.dialects.values import element, is_index, make_constant, rank, tensor_type
from opfuse.reference.interpreter import evaluate_alone
from opfuse.support.elements import ELEMENTS, I1, I32, Kind
from opfuse.text.module import name_exactly, to_text
from tests import random_steps
from tests.programs import ELEMENT, Ops

SIZES = (4, 4, 2, 3, 8, 4, 1, 16, 2, 8, 1, 0)
_MOST_ELEMENTS, _MOST_RANK = 4096, 5
_KEEPS_FLOATS_EXACT = (opf.ViewOp, opf.ConcatOp, opf.TakeOp, opf.TakeAlongOp, opf.PutOp, opf.Indexed)


@dataclass(repr=False)
class Case:
    text: str
    arguments: list

    def __repr__(self):
        return "\n".join([self.text, *(f"{each!r}" for each in self.arguments)])


class Maker:
    """What the steps of random_steps.py build with."""

    def __init__(self, integer):
        self.integer, self.block = integer, Block()
        self.ops = Ops(self.block)
        self.contents, self.exact, self.values = {}, set(), []
        self.generator = np.random.default_rng(integer(0, 2**32))
        self.float = ELEMENT[self.pick("f32", "bf16", "f16", "f32", "f64")]
        self.has_unknowns, self.has_specials = self.chance(2), self.chance(4)

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def chance(self, one_in):
        return self.pick(*range(one_in)) == one_in - 1

    def size(self):
        return self.pick(*SIZES)

    def shape(self, x):
        return self.contents[x].shape

    def axis(self, x):
        return self.pick(*range(-1, -1 - rank(x), -1), *range(rank(x))) if rank(x) else 0

    def any_element(self, kinds=Kind.ANY):
        return self.pick(*(of for of in (self.float, I32, *ELEMENTS) if of.kind in kinds and not of.is_fp8))

    def _array(self, shape, of):
        if of.kind is not Kind.FLOAT:
            return np.asarray(
                self.generator.integers(-2, 2 if of is I1 else 6, shape) > -1
                if of is I1
                else self.generator.integers(-2, 6, shape)
            ).astype(of.dtype)
        array = np.asarray(np.round(self.generator.standard_normal(shape) * 32) / 32)
        if self.has_specials and array.size and self.chance(2):
            array.flat[self.generator.integers(array.size)] = self.pick(np.nan, np.inf, -np.inf)
        return array.astype(of.dtype)

    def stated(self, shape):
        """A size of 1 is less often a `?`, since that cannot stretch."""
        return [None if self.has_unknowns and self.chance(6 if size == 1 else 3) else size for size in shape]

    def argument(self, shape, of, contents=None):
        argument = self.block.insert_arg(tensor_type(self.stated(shape), of), len(self.block.args))
        self.contents[argument] = (
            self._array(shape, of) if contents is None else np.asarray(contents, of.dtype).reshape(shape)
        )
        self.exact.add(argument)
        return argument

    def operand(self, shape, of):
        """Of that shape: an earlier value if there is one, or a constant, or a new argument."""
        earlier = [x for x in reversed(self.values) if element(x) is of and self.shape(x) == tuple(shape)]
        kind = self.pick("earlier", "argument", "earlier", "splat", "earlier", "argument", "dense")
        if kind == "earlier" and earlier:
            return self.pick(*earlier)
        if kind in ("splat", "dense") and math.prod(shape) <= 64:
            return self.constant(self.pick(1, 0, 2, -1, 0.5) if kind == "splat" else self._array(shape, of), of, shape)
        return self.argument(shape, of)

    def partner(self, x, of=None):
        """One that broadcasts with x."""
        shape = self.shape(x)
        ones = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(len(shape))]
        return self.operand(
            self.pick(shape, shape, shape[-1:], shape, (), shape[1:], *ones, (2, *shape)), of or element(x)
        )

    def constant(self, contents, of, shape=()):
        self.block.add_op(op := make_constant(contents, tensor_type(shape, of)))
        return self.settled(op.result)

    def index(self, size):
        """As a constant, as an argument, or as the size of an earlier value."""
        sources = [(x, axis) for x in self.values for axis, own in enumerate(self.shape(x)) if own == size]
        kind = self.pick("dimension", "constant", "argument")
        if kind == "argument":
            value = self.block.insert_arg(IndexType(), len(self.block.args))
        elif kind == "dimension" and sources:
            x, axis = self.pick(*sources)
            self.block.add_ops([number := make_constant(axis, IndexType()), op := tensor.DimOp(x, number)])
            value = op.result
        else:
            self.block.add_op(op := make_constant(size, IndexType()))
            value = op.result
        self.contents[value] = size
        self.exact.add(value)
        return value

    def shaped(self, name, x, shape, of=None, **attributes):
        """A reshape, a broadcast or an iota."""
        stated = self.stated(shape)
        sizes = [self.index(size) for size, static in zip(shape, stated, strict=True) if static is None]
        type = "x".join([*("?" if size is None else str(size) for size in stated), (of or element(x)).name])
        return self(name, *([] if x is None else [x]), *sizes, type=type, **attributes)

    def __call__(self, name, *operands, **attributes):
        made = getattr(self.ops, name)(*operands, **attributes)
        return self.settled(made[0] if isinstance(made, tuple) else made)

    def settled(self, value):
        """Checks and evaluates the value's op. A VerifyException withdraws the step."""
        op = value.owner
        if isinstance(op, Op):
            op.check()
            shapes, sizes = Shapes(), {}
            shapes.visit(op)
            for x in op.operands:
                own = [(None, self.contents[x])] if is_index(x) else enumerate(self.shape(x))
                sizes |= {Symbol(x, axis): size for axis, size in own}
            if not all(need.holds(Evaluator(sizes)) for need in shapes.requirements):
                raise VerifyException("the sizes do not fit")
        if isinstance(op, opf.Indexed | opf.Attention):  # only their sizes are needed
            for result in op.results:
                self.contents[result] = np.zeros([Evaluator(sizes)(size) for size in shapes[result]])
        else:
            self.contents[value] = np.asarray(evaluate_alone(op, [self.contents[x] for x in op.operands]))
        if self.contents[value].size > _MOST_ELEMENTS or rank(value) > _MOST_RANK:
            raise VerifyException("it is too large")
        is_moved = (
            not op.operands or isinstance(op, _KEEPS_FLOATS_EXACT) or op.name in ("opf.neg", "opf.max", "opf.select")
        )
        for result in op.results:
            if element(result).kind is not Kind.FLOAT or (is_moved and self.exact.issuperset(op.operands)):
                self.exact.add(result)
        self.values += op.results if isinstance(op, Op) else ()
        return value

    def source(self, kinds=Kind.ANY, least_rank=0, exact=False):
        """Mostly the latest value that suits. An op with a step in it takes only those that no rounding can move."""
        suiting = [
            x
            for x in reversed(self.values)
            if element(x).kind in kinds and rank(x) >= least_rank and (not exact or x in self.exact)
        ]
        if suiting:
            return self.pick(suiting[0], suiting[0], *suiting[:2], self.pick(*suiting))
        shape = [self.size() for _ in range(max(least_rank, self.pick(2, 2, 3, 1, 4, 0)))]
        self.values.append(self.argument(shape, self.float if Kind.FLOAT in kinds else self.any_element(kinds)))
        return self.values[-1]

    def step(self):
        length = len(self.block.ops)
        try:
            self.pick(*random_steps.STEPS)(self)
        except VerifyException:
            for op in list(self.block.ops)[length:][::-1]:
                self.values = [x for x in self.values if x.owner is not op]
                self.block.erase_op(op)

    def _may_donate(self, x):
        """If a put updates it, or every result of its type has its size."""
        alike = [result for result in self.block.last_op.operands if result.type == x.type]
        is_put = any(isinstance(use.operation, opf.PutOp) and use.index == 0 for use in x.uses)
        return (is_put or alike) and all(self.shape(result) == self.shape(x) for result in alike)

    def finish(self):
        last = self.source()
        self.block.add_op(
            func.ReturnOp(self.values[-1], last, *(self.pick(*self.values) for _ in range(self.pick(0, 1, 2))))
            if self.chance(2)
            else func.ReturnOp(self.values[-1])
        )
        for argument in self.block.args:
            name_exactly(argument, f"arg{argument.index}")
        tensors = [x for x in self.block.args if not is_index(x)]
        donated = [x for x in tensors if self._may_donate(x) and self.chance(2)]
        flags = [DictionaryAttr(to_attributes({"opf.donate": x in donated})) for x in self.block.args]
        types = (self.block.arg_types, self.block.last_op.operand_types)
        function = func.FuncOp("main", types, Region(self.block), arg_attrs=to_attribute(flags) if donated else None)
        return Case(to_text(ModuleOp([function])), [self.contents[x] for x in self.block.args])


def program_from(integer):
    """`integer(least, most)` makes every choice."""
    maker = Maker(integer)
    for _ in range(maker.pick(*range(2, 15))):
        maker.step()
    return maker.finish()


@strategies.composite
def programs(draw):
    return program_from(lambda least, most: draw(strategies.integers(least, most)))
