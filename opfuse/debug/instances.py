"""Makes small programs that fit a rule's pattern.

Every decision is a numbered choice among options, the simplest first. So a search can change one choice at
a time to get past the rule's conditions, and setting choices to 0 shrinks a counterexample.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Block, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.debug.attention_instances import masked_attention
from opfuse.debug.extreme_inputs import float_limits
from opfuse.debug.plugin_instances import attribute_options, operand_types
from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op, signature
from opfuse.dialects.opf.layers import REDUCTIONS
from opfuse.dialects.plugin import PLUGIN_OPS, PluginOp
from opfuse.dialects.values import StaticShape, element, make_constant, rank, static_shape, tensor_type
from opfuse.passes.registry import built_in_rules
from opfuse.rules.driver import try_rule
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.syntax import Call, Choice, Items, Literal, Name, Rule, Term
from opfuse.rules.vocabulary import find_op
from opfuse.support.elements import BF16, F16, F32, F64, I1, I8, I32, I64, Element, Kind
from opfuse.text.module import name_exactly

_Option = TypeVar("_Option")

_SIZES = (2, 3, 4, 3, 1, 4, None, 8, 6, 2, 64)  # repeats make equal sizes likely
_ELEMENTS = (F32, F16, F64, BF16, I32, F32, I8, I64, I1)
_LEAVES = (*["argument"] * 4, "splat", "splat", "dense", "again", "derived", "extreme")
_SELECT_LEAVES = (*_LEAVES, *["fill"] * 6)  # a select often fills with a very low number, as a mask
_EXTREME_NUMBERS = (-0.0, math.inf, -math.inf, math.nan, 1000, 0.001, 60000, -60000)
_MAX_ELEMENTS = 20_000

# Operands of the ops that are particular about shapes. A letter is a size, and * the other axes.
_OPERANDS = {
    "matmul": ["*mk", "+kn"],
    "grouped_matmul": ["mk", "3kn", "4:i32"],
    "rms_norm": ["*d", "d"],
    "layer_norm": ["*d", "d", "d"],
    "rope": ["*h4", "*:i32"],
    "take": ["*", "n:i32"],
    "take_along": ["*", "*:i32"],
    "put": ["n*", "m:i32", "m*"],
    "scatter_reduce": ["n*", "m*:i32", "m*"],
    "attention": ["bs42", "bt22", "bt2e", "st:i1"],
    "varlen_attention": ["n42", "m22", "m2e", "3:i32", "3:i32"],
    "paged_attention": ["n42", "8p22", "8p2e", "3:i32", "24:i32", "2:i32"],
    "sample": ["bv", "b", "b", "b:i32", "b"],
}
_ATTRIBUTES: dict[str, Sequence[Any]] = {
    "kind": REDUCTIONS,
    "eps": (1e-5, 0.25),
    "theta": (100.0,),
    "k": (1, 2),
    "step": (None, None, None, 2, -1),
    "scale": (None, 0.3),
    "softcap": (None, 2.0),
    "causal": (None, "bottom_right", "top_left"),
    "window": (None, 2),
    "rope_theta": (None, 100.0),
}
_WINDOW_ATTRIBUTES: dict[str, Sequence[Any]] = {
    "axes": ([-1], [0]),
    "window": ([2], [1], [3]),
    "strides": (None, [2]),
    "dilations": (None, [2]),
    "padding": (None, [1, 1], [2, 0]),
}
_VIEWS = ("reshape", "transpose", "slice", "broadcast")
# A kernel op is made as users' programs make it: from one of these ops, by the built-in rules.
_KERNEL_SOURCES = {
    "gemm": (*["matmul"] * 4, "grouped_matmul"),
    "map": ("neg", "add", "take", "put"),
    "reduce": ("softmax", "reduce", "rms_norm"),
    "scan": ("cumsum", "cumprod"),
    "attention": ("attention", "varlen_attention"),
    "sort": ("sort", "topk"),
    "sample": ("sample",),
    "stencil": ("reduce_window",),
    "scatter_reduce": ("scatter_reduce",),
}


class Wish(NamedTuple):
    """What the op that will read a value would like it to be. Names that are already bound ignore it."""

    shape: StaticShape
    element: Element


class Instance:
    """Builds `function`, whose op `root` fits the pattern. A VerifyException says that the choices clash."""

    def __init__(self, rule: Rule, choices: dict[str, int], random: Random) -> None:
        self.choices: dict[str, int] = {}  # those that this instance used
        self.has_extreme_constant = False
        self._given, self._random = choices, random
        self._steps = rule.terms
        self._bound: dict[str, Any] = {}
        self._block = Block()
        self._made: list[SSAValue] = []

        shape = tuple(self._size(f"size{axis}") for axis in range(self._pick("rank", (2, 1, 3, 4, 2, 0))))
        top = self._value(Name(rule.place, rule.steps[-1].name), Wish(shape, self._pick("element", _ELEMENTS)), "")
        assert isinstance(top.owner, Op)
        self.root = top.owner
        alive = [
            value for value in self._made if isinstance(value.owner, Op) and value.owner.parent and value is not top
        ]
        extra = [value for number, value in enumerate(alive) if self._pick(f"use{number}", (False,) * 4 + (True,))]
        self._block.add_op(func.ReturnOp(*self.root.results, *extra))
        assert self._block.last_op is not None
        self.function = func.FuncOp(
            "main", (self._block.arg_types, self._block.last_op.operand_types), Region(self._block)
        )

    def _pick(self, site: str, options: Sequence[_Option]) -> _Option:
        if not options:
            raise VerifyException("there is nothing to choose from")
        number = self._given[site] if site in self._given else self._random.randrange(1 << 20)
        return options[self.choices.setdefault(site, number) % len(options)]

    def _size(self, site: str) -> int | None:
        return self._pick(site, _SIZES)

    def _value(self, term: Term, wish: Wish, site: str, leaves: Sequence[str] = _LEAVES) -> SSAValue:
        if isinstance(term, Choice):
            number = self._pick(f"{site}|", range(len(term.parts)))
            return self._value(term.parts[number], wish, f"{site}|{number}", leaves)
        if isinstance(term, Literal):
            is_zero = term.value == 0 and wish.element.kind is Kind.FLOAT  # a 0 in a pattern matches both signs
            return self._constant(self._pick(f"{site}.sign", (0.0, -0.0)) if is_zero else term.value, wish, site)
        if isinstance(term, Call) and term.name == "constant":
            return self._leaf(
                Wish(tuple(size or 1 for size in wish.shape), wish.element),
                site,
                None,
                ("splat", "dense", "splat", "dense", "extreme"),
            )
        if isinstance(term, Call):
            return self._call(term, wish, site)
        assert isinstance(term, Name)
        if term.name == "_":
            return self._leaf(wish, site, None, leaves)
        if term.name not in self._bound:
            step = self._steps.get(term.name)
            self._bound[term.name] = (
                self._value(step, wish, term.name) if step else self._leaf(wish, term.name, term.name, leaves)
            )
        bound: SSAValue = self._bound[term.name]
        return bound

    def _constant(self, number: float, wish: Wish, site: str) -> SSAValue:
        if not wish.element.can_hold(number):
            raise VerifyException("the element cannot hold the number")
        shape = tuple(size or 1 for size in wish.shape)
        self._block.add_op(op := make_constant(number, tensor_type(shape, wish.element)))
        return op.result

    def _leaf(self, wish: Wish, site: str, name: str | None, kinds: Sequence[str] = _LEAVES) -> SSAValue:
        """Returns a value for a free name: a new argument, a constant, or a value that the program already has."""
        if math.prod(size or 1 for size in wish.shape) > _MAX_ELEMENTS:
            raise VerifyException("too large")
        type = tensor_type(wish.shape, wish.element)
        kind = self._pick(f"{site}.leaf", kinds)
        alike = [
            value
            for value in self._made
            if value.type == type and (value.first_use or value.owner is self._block or value.owner.parent)
        ]
        if kind in ("extreme", "fill") and wish.element.kind is Kind.FLOAT:
            self.has_extreme_constant = True
            lowest = -float_limits(wish.element)[0]
            numbers = _EXTREME_NUMBERS if kind == "extreme" else (lowest, -math.inf, lowest, -1e4)
            return self._constant(self._pick(f"{site}.number", numbers), wish, site)
        if kind in ("splat", "extreme"):
            length = next((static_shape(value)[-1] for value in self._made if rank(value)), None) or 2
            return self._constant(self._pick(f"{site}.number", (length, 1 / length, 0.25, 0, 1, 2, -1)), wish, site)
        if kind == "dense" and None not in wish.shape:
            contents = np.arange(math.prod(size or 0 for size in wish.shape)).reshape(wish.shape) % 5 - 2  # type: ignore[arg-type]
            if wish.element is I1 and len(wish.shape) > 1:
                contents = np.tril(np.ones_like(contents))  # a causal mask
            self._block.add_op(op := make_constant(contents, type))
            return op.result
        if kind in ("again", "derived") and alike:
            earlier = self._pick(f"{site}.which", alike[::-1])
            return earlier if kind == "again" else self._add(opf.SliceOp.of([earlier], [type], axis=0, step=-1))
        argument = self._block.insert_arg(type, len(self._block.args))
        name_exactly(argument, name or f"arg{argument.index}")
        self._made.append(argument)
        return argument

    def _add(self, op: Op) -> SSAValue:
        self._block.add_op(op)
        op.check()
        self._made.append(op.results[0])
        return op.results[0]

    def _call(self, call: Call, wish: Wish, site: str) -> SSAValue:
        fixed = list(call.arguments[: -1 if call.rest else None])
        name = call.name.removeprefix("opf.")
        if name == "kernel.attention" and len(fixed) < 3:
            return self._attention_with_regions(wish, site)
        if name == "elementwise":
            arities = {"cast": 1} | {each: op.ROW.arity for each, op in opf.TABLE_OPS.items()}
            fitting = [
                each for each, arity in arities.items() if arity == len(fixed) or (call.rest and arity > len(fixed))
            ]
            name = self._pick(
                f"{site}.op",
                sorted(fitting, key=lambda each: each != "add") + [each for each in fitting if arities[each] > 1],
            )
        elif name in ("plugin", "kernel.plugin"):
            name = self._pick(f"{site}.op", list(PLUGIN_OPS))
        elif name == "view" or name.startswith("kernel."):
            name = self._pick(f"{site}.op", _VIEWS if name == "view" else _KERNEL_SOURCES[name.removeprefix("kernel.")])
        op_class = find_op(name)
        assert op_class is not None

        arity = self._pick(f"{site}.arity", (2, 1, 3, 14)) if name == "concat" else signature(op_class).operands.least
        terms = fixed + [Name(call.place, "_")] * (max(arity - len(fixed), 0) if call.rest else 0)
        if call.any_order or (issubclass(op_class, opf.TableOp) and op_class.ROW.commutative):
            terms = list(self._pick(f"{site}.order", list(permutations(terms[:3]))) + tuple(terms[3:]))
        operands = self._operands(name, op_class, terms, wish, site)
        attributes = self._attributes(call, op_class, operands, site)
        if call.name == "kernel.reduce" and self._pick(f"{site}.sibling", (False, False, False, True)):
            self._as_kernel(self._build(op_class, operands, attributes, wish, site), f"{site}.sibling")  # same rows
        result = self._build(op_class, operands, attributes, wish, site)
        return self._as_kernel(result, site) if call.name.startswith("kernel.") else result

    def _operands(self, name: str, op_class: type[Op], terms: Sequence[Term], wish: Wish, site: str) -> list[SSAValue]:
        """Builds an op's operands. Ops and bound names come first, so that the free names can be made to fit."""

        def is_free(term: Term) -> bool:
            return isinstance(term, Literal) or (
                isinstance(term, Name) and term.name not in {*self._bound, *self._steps}
            )

        made: dict[int, SSAValue] = {}
        sizes: dict[str, Any] = {"*": wish.shape[: -2 if name == "matmul" else -1 if name != "take" else None]}
        if name == "matmul" and len(wish.shape) > 1 and self._pick(f"{site}.as_wished", (True, False)):
            sizes |= {"m": wish.shape[-2], "n": wish.shape[-1]}
        is_select = issubclass(op_class, opf.TableOp) and op_class.ROW.condition
        for position in sorted(
            range(len(terms)), key=lambda position: is_free(terms[position]) and name not in _OPERANDS
        ):
            here, shape = f"{site}.{position}", wish.shape
            of = next((element(value) for at, value in made.items() if not (is_select and at == 0)), wish.element)
            template = _OPERANDS[name][position % len(_OPERANDS[name])] if name in _OPERANDS else None
            if template is not None:
                shape, of = (
                    self._from_template(template, sizes, here),
                    {"i32": I32, "i1": I1}.get(template.partition(":")[2], of),
                )
            elif issubclass(op_class, PluginOp):
                proposed = operand_types(
                    op_class.DEFINITION.schema, shape, wish.element, lambda x: self._size(site + x)
                )
                shape, of = proposed[position % len(proposed)]
            elif issubclass(op_class, opf.ElementwiseOp | opf.BroadcastOp):
                widest = max(map(static_shape, made.values()), key=len, default=shape)
                shape = self._narrowed(self._pick(f"{here}.from", (widest, widest, shape)), here)
            elif name == "reshape":
                shape = self._regrouped(shape, here)
            elif made:
                shape = static_shape(next(iter(made.values())))
            if name == "cast" or (name == "compare" and not made):
                of = self._pick(f"{here}.element", _ELEMENTS)
            wanted = Wish(shape, I1 if is_select and position == 0 else of)
            made[position] = self._value(terms[position], wanted, here, _SELECT_LEAVES if is_select else _LEAVES)
            if template is not None:
                _learn_sizes(template, static_shape(made[position]), sizes)
        return [made[position] for position in range(len(terms))]

    def _from_template(self, template: str, sizes: dict[str, Any], site: str) -> StaticShape:
        shape: list[int | None] = []
        for letter in template.partition(":")[0]:
            if letter in "*+":  # + may broadcast
                shape += sizes["*"] if letter == "*" else self._narrowed(sizes["*"], site)
            else:
                shape.append(
                    int(letter)
                    if letter.isdigit()
                    else sizes[letter]
                    if letter in sizes
                    else self._size(f"{site}.{letter}")
                )
        return tuple(shape)

    def _narrowed(self, shape: StaticShape, site: str) -> StaticShape:
        """Returns a shape that broadcasts to this one."""
        ones = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(len(shape))]
        return self._pick(f"{site}.broadcast", [shape] * 4 + [(), shape[-1:], shape[1:], *ones])

    def _regrouped(self, shape: StaticShape, site: str) -> StaticShape:
        """Returns another shape with as many elements."""
        options = [shape, (1, *shape), (*shape, 1), tuple(size for size in shape if size != 1)]
        for axis, size in enumerate(shape):
            if size in (2, 4, 6, 8, 64):
                options += [(*shape[:axis], *cut, *shape[axis + 1 :]) for cut in ((2, size // 2), (size // 2, 2))]
            if axis:
                merged = size and shape[axis - 1] and size * (shape[axis - 1] or 1)
                options.append((*shape[: axis - 1], merged, *shape[axis + 1 :]))
        return self._pick(f"{site}.regroup", options)

    def _attributes(self, call: Call, op_class: type[Op], operands: Sequence[SSAValue], site: str) -> dict[str, Any]:
        axes = range(-1, -1 - (rank(operands[0]) if operands else 1), -1)
        both_ways = [*axes, *(axis % len(axes) for axis in axes)]
        half = (static_shape(operands[0])[-1] or 0) // 2 if operands and axes else 0
        options: dict[str, Sequence[Any]] = {
            **_ATTRIBUTES,
            "start": (None, None, half, half, 1, -2),
            "stop": (None, None, half, half, 2, -1),
            "axis": [0] if op_class in (opf.PutOp, opf.ScatterReduceOp) else both_ways,
            "axes": [[axis] for axis in both_ways] + [list(axes)],
            "perm": [list(order) for order in permutations(range(len(axes)))],
            **(_WINDOW_ATTRIBUTES if op_class is opf.ReduceWindowOp else {}),
            **(op_class.ROW.attributes if issubclass(op_class, opf.TableOp) else {}),
            **(attribute_options(op_class.DEFINITION.schema) if issubclass(op_class, PluginOp) else {}),
        }
        is_open = call.other_attributes or find_op(call.name) is not op_class or (call.rest and call.rest.name == "_")
        if op_class is opf.SliceOp and is_open and not call.attributes and self._pick(f"{site}.halved", (False, True)):
            return {"axis": -1, self._pick(f"{site}.half", ("start", "stop")): half}
        attributes = {}
        for name in signature(op_class).attributes:
            choices = options.get(name, (None, True))
            if name in call.attributes:
                attributes[name] = self._attribute(call.attributes[name], choices, f"{site}.{name}", both_ways)
            elif is_open:
                attributes[name] = self._pick(f"{site}.{name}", choices)
        return attributes

    def _attribute(self, term: Term, options: Sequence[Any], site: str, axes: Sequence[int]) -> Any:
        if isinstance(term, Literal):
            return term.value
        if isinstance(term, Choice):
            return self._attribute(self._pick(f"{site}|", term.parts), options, site, axes)
        if isinstance(term, Items):
            return [self._attribute(part, axes, f"{site}.{number}", axes) for number, part in enumerate(term.parts)]
        assert isinstance(term, Name)
        return (
            self._pick(site, options)
            if term.name == "_"
            else self._bound.setdefault(term.name, self._pick(site, options))
        )

    def _build(
        self, op_class: type[Op], operands: list[SSAValue], attributes: dict[str, Any], wish: Wish, site: str
    ) -> SSAValue:
        source = static_shape(operands[0]) if operands else ()
        if op_class is opf.CastOp:
            return self._add(op_class.of(operands, [tensor_type(source, wish.element)]))
        if op_class is opf.ReshapeOp:
            shape = self._pick(f"{site}.shape", [wish.shape, self._regrouped(source, site)])
        elif op_class is opf.BroadcastOp:
            padded = (1,) * (len(wish.shape) - len(source)) + source
            wished = (1,) * (len(source) - len(wish.shape)) + wish.shape
            shape = tuple(own if own != 1 else other for own, other in zip(padded, wished, strict=True))
        elif op_class is opf.IotaOp:
            shape = wish.shape
        else:
            return self._add(op_class.of(operands, **attributes))
        unknown = shape.count(None) if op_class is not opf.ReshapeOp or shape.count(None) > 1 else 0
        sizes = [self._block.insert_arg(IndexType(), len(self._block.args)) for _ in range(unknown)]
        type = tensor_type(shape, element(operands[0]) if operands else wish.element)
        return self._add(op_class.of([*operands, *sizes], [type], **attributes))

    def _as_kernel(self, result: SSAValue, site: str) -> SSAValue:
        """Routes the op to its kernel, which may then absorb an add, so as to have inputs of its own."""
        made = self._apply(result, ("to_gemm", "start_", "_to_", "_attention"))
        if isinstance(made.owner, kernel.RegionKernel) and self._pick(f"{site}.grown", (False, True)):
            addend = self._leaf(
                Wish(self._narrowed(static_shape(made), f"{site}.addend"), element(made)), f"{site}.addend", None
            )
            made = self._apply(self._add(opf.TABLE_OPS["add"].of([made, addend])), ("grow_",))
        self._made += [made] * (made not in self._made)
        return made

    def _attention_with_regions(self, wish: Wish, site: str) -> SSAValue:
        """Returns a kernel.attention that has been through none, some or all of the steps that make its mask region."""
        made = masked_attention(
            self._block,
            wish.element,
            lambda name, options: self._pick(f"{site}.{name}", options),
            lambda shape, of: self._leaf(Wish(shape, of), site, None, ["argument"]),
        )
        for name in ("dense_attention", "absorb_mask", "select_is_mask")[: self._pick(f"{site}.steps", (1, 2, 3))]:
            made = self._apply(made, [name])
        return made

    def _apply(self, result: SSAValue, rule_names: Sequence[str]) -> SSAValue:
        op = result.owner
        assert isinstance(op, Op)
        for rule in built_in_rules():
            if any(part in rule.name for part in rule_names) and isinstance(done := try_rule(rule, op), Rewrite):
                made = done.replacement[0]
                return made.owner.x if isinstance(made.owner, opf.ReshapeOp) else made
        raise VerifyException("no kernel for it")


def _learn_sizes(template: str, shape: StaticShape, sizes: dict[str, Any]) -> None:
    letters = template.partition(":")[0]
    named = letters.lstrip("*+")
    if letters[1:] == "*":
        sizes |= {letters[0]: shape[0], "*": shape[1:]} if shape else {}
        return
    sizes.update(zip(reversed(named), reversed(shape), strict=False))
    if letters.startswith("*"):
        sizes["*"] = shape[: max(len(shape) - len(named), 0)]
