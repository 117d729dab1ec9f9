"""Checks a rule against the op definitions when it is loaded, so that mistakes show even if it never matches."""

import inspect

from opfuse.dialects import kernel
from opfuse.dialects.base import Op, describe, signature, spelled_for
from opfuse.rules import predicates  # noqa: F401 (registers the built-in ones)
from opfuse.rules.syntax import Call, Choice, Items, Literal, Name, Operator, Rest, Rule, Term
from opfuse.rules.vocabulary import (
    BUILDERS,
    OP_CLASSES,
    PREDICATES,
    USERS_PREDICATES,
    find_function,
    find_op,
    find_op_or_class,
    op_names,
)
from opfuse.support.errors import Location, OpfuseError, did_you_mean


def check_rule(rule: Rule) -> None:
    bound = _check_match(rule)
    for condition in rule.conditions:
        _check_expression(condition.test, bound, emits=False)
    for step in rule.definitions:
        _check_expression(step.term, bound, emits=True)
        if step.name in bound:
            raise OpfuseError(f"'{step.name}' is already bound", step.place)
        bound.add(step.name)
    _check_expression(rule.emitted, bound, emits=True)
    for term in (*(step.term for step in rule.definitions), rule.emitted):
        _check_root_is_not_an_operand(term, rule.steps[-1].name)


def emits_its_root(root: str, term: Term) -> OpfuseError:
    return OpfuseError(f"'{root}' is what the rule replaces, so it cannot be part of the result", term.place)


def _check_root_is_not_an_operand(term: Term, root: str) -> None:
    """Raises if an emitted op uses the root, which will be erased. Builders and `like` may still inspect it."""
    if isinstance(term, Name) and term.name == root:
        raise emits_its_root(root, term)
    if isinstance(term, Call) and find_op(term.name):
        for argument in term.arguments:
            _check_root_is_not_an_operand(argument, root)


def root_calls(term: Term) -> list[Call]:
    """Returns the alternatives for the root op, which is the last line of the match."""
    if isinstance(term, Choice):
        return [call for option in term.parts for call in root_calls(option)]
    if not isinstance(term, Call) or term.name == "constant":
        raise OpfuseError("expected an op: the last line of a match is what the rule replaces", term.place)
    return [term]


def _check_match(rule: Rule) -> set[str]:
    bound: set[str] = set()
    unused: dict[str, Location] = {}
    for step in rule.steps:
        _check_pattern(step.term)
        mentioned = {term.name for term in step.term.walk() if isinstance(term, Name | Rest)} - {"_"}
        if step.name == "_":
            raise OpfuseError("expected a name for the line: '_' binds nothing", step.place)
        if step.name in bound | mentioned:
            raise OpfuseError(f"'{step.name}' is already bound; define a name once, before its uses", step.place)
        bound |= mentioned | {step.name}
        unused = {name: place for name, place in unused.items() if name not in mentioned} | {step.name: step.place}
    for name, place in list(unused.items())[:-1]:
        raise OpfuseError(f"'{name}' is not used by any later line of the match", place)
    root_calls(rule.steps[-1].term)
    _check_roles(rule)
    return bound


def _check_roles(rule: Rule) -> None:
    """Raises if one name is used for two kinds of thing, such as a value and an attribute, which can never match."""
    roles = dict.fromkeys(rule.terms, "a value")

    def visit(term: Term, role: str) -> None:
        if isinstance(term, Name | Rest) and term.name != "_" and roles.setdefault(term.name, role) != role:
            raise OpfuseError(f"'{term.name}' is already {roles[term.name]}, so it cannot be {role}", term.place)
        if not isinstance(term, Call):
            for part in term.children():
                visit(part, role)
            return
        for argument in term.arguments:
            visit(argument, "several operands" if isinstance(argument, Rest) else "a value")
        for value in term.attributes.values():
            visit(value, "an attribute")
        if term.other_attributes is not None:
            visit(term.other_attributes, "several attributes")

    for step in rule.steps:
        visit(step.term, "a value")


def _check_pattern(term: Term) -> None:
    if isinstance(term, Choice):
        for option in term.parts:
            _check_pattern(option)
    elif isinstance(term, Call):
        if find_op_or_class(term.name) is None:
            hint = did_you_mean(term.name, [*op_names(), *OP_CLASSES])
            raise OpfuseError(f"unknown op '{term.name}'{hint}", term.place)
        _check_op(term, find_op(term.name), emits=False)
        for argument in term.arguments[: -1 if term.rest else None]:
            _check_pattern(argument)
        for value in term.attributes.values():
            for part in value.walk():
                if not isinstance(part, Name | Literal | Items | Choice):
                    raise OpfuseError("expected a name or a literal; compute in 'where'", part.place)
    elif isinstance(term, Rest):
        raise OpfuseError("expected '...' only as the last operand", term.place)
    elif not isinstance(term, Name) and not (isinstance(term, Literal) and isinstance(term.value, int | float)):
        raise OpfuseError("expected an op, a name or a number; compute in 'where'", term.place)


def _check_op(call: Call, op_class: type[Op] | None, emits: bool) -> None:
    for name, value in call.keywords.items():
        if not (emits and name == "like"):
            raise OpfuseError(f"attributes go in braces: {call.name}(...) {{{name} = ...}}", value.place)
    if op_class is None:
        if call.name == "constant" and (call.attributes or any(each is not call.rest for each in call.arguments)):
            raise OpfuseError("'constant' takes nothing; name it on a line of its own: c = constant()", call.place)
        return
    expected = signature(op_class)
    fixed = sum(not isinstance(argument, Rest) for argument in call.arguments)
    is_open = fixed < len(call.arguments)
    if fixed > expected.operands.most or (fixed < expected.operands.least and not is_open):
        raise OpfuseError(f"'{call.name}' takes {expected.operands.expectation('operand')}, got {fixed}", call.place)
    for name, value in call.attributes.items():
        if name not in expected.attributes:
            hint = did_you_mean(name, expected.attributes)
            raise OpfuseError(f"'{call.name}' has no attribute '{name}'{hint}", value.place)
        wanted = expected.attributes[name]
        if isinstance(value, Literal) and not spelled_for(value.value, wanted):
            raise OpfuseError(f"expected '{name}' to be {describe(wanted)}", value.place)
    is_anything = not emits and call.rest is not None and call.rest.name == "_"
    for name in expected.required:
        if name not in call.attributes and call.other_attributes is None and not is_anything:
            raise OpfuseError(f"'{call.name}' needs the attribute '{name}': add {{{name} = ...}}", call.place)
    if emits and issubclass(op_class, kernel.KernelOp) and not all(each.optional for each in op_class.REGION_DEFS):
        raise OpfuseError(f"'{call.name}' has a region, so only a builder can emit it", call.place)


def _check_expression(term: Term, bound: set[str], emits: bool) -> None:
    if isinstance(term, Name | Rest) and term.name not in bound:
        hint = did_you_mean(term.name, bound)
        raise OpfuseError(f"'{term.name}' is not bound by the match{hint}", term.place)
    if isinstance(term, Choice) or (isinstance(term, Call) and term.any_order):
        raise OpfuseError("'|', '?' and 'in any order' belong in the match", term.place)
    if isinstance(term, Call):
        if term.name in bound and not find_op(term.name) and find_function(term, emits)[0] is None:
            hint = "if the '(' after it begins a new condition, join the two with 'and'"
            raise OpfuseError(f"'{term.name}' is not a function: {hint}", term.place)
        _check_call(term, emits)
    is_op = isinstance(term, Call) and emits and find_op(term.name) is not None
    operands = term.arguments if isinstance(term, Call) else ()
    for child in term.children():  # ops cannot be built inside an operator, an attribute or `like`
        is_read_only = isinstance(term, Operator) or (is_op and child not in operands)
        _check_expression(child, bound, emits and not is_read_only)


def _check_call(call: Call, emits: bool) -> None:
    if emits and (op_class := find_op(call.name)):
        _check_op(call, op_class, emits=True)
        return
    function, is_builder = find_function(call, emits)
    if function is None and find_op(call.name):
        hint = "an op belongs in the match, or in 'emit' as an operand or on a line of its own"
        raise OpfuseError(f"'{call.name}' is not a predicate: {hint}", call.place)
    if function is None:
        kind, known = ("op or builder", [*op_names(), *BUILDERS]) if emits else ("predicate", [])
        hint = did_you_mean(call.name, [*known, *PREDICATES, *USERS_PREDICATES])
        raise OpfuseError(f"unknown {kind} '{call.name}'{hint}", call.place)
    if call.attributes or call.other_attributes:
        raise OpfuseError(f"'{call.name}' is a function, so it takes no attributes", call.place)
    if not any(isinstance(argument, Rest) for argument in call.arguments):
        try:
            inspect.signature(function).bind(*[None] * is_builder, *call.arguments, **call.keywords)
        except TypeError as error:
            names = ", ".join(list(inspect.signature(function).parameters)[is_builder:])
            raise OpfuseError(f"'{call.name}' takes ({names}): {error}", call.place) from None
