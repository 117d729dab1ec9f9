"""What the passes share."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from opfuse.dialects import launch
from opfuse.dialects.locations import error_at
from opfuse.passes.common.dimensions import remembering_shapes
from opfuse.rules.driver import RuleSet
from opfuse.rules.parser import parse_rules
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.syntax import Rule
from opfuse.rules.vocabulary import BUILT_IN_FOLDER, builder
from opfuse.support.errors import OpfuseError, Source, did_you_mean
from opfuse.text.module import first_foreign, functions


@builder
def with_operand(rewrite: Rewrite, old: SSAValue, new: SSAValue) -> SSAValue:
    """The root op again, reading `new` where it read `old`."""
    root = rewrite.root
    operands = [new if operand is old else operand for operand in root.operands]
    return rewrite.insert(
        root.create(operands=operands, result_types=root.result_types, properties=root.properties)
    ).results[0]


def expect_imported(module: ModuleOp) -> None:
    if (foreign := first_foreign(module)) is not None:
        raise error_at(foreign, "is not in opf: run import-stablehlo first")


@dataclass(frozen=True)
class FunctionPass(ModulePass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if launch.VERSION_STAMP in op.attributes:  # its tensors are buffers now, and no longer values
            return
        expect_imported(op)
        for function in functions(op):
            self.run(function)

    @abstractmethod
    def run(self, function: func.FuncOp) -> None: ...


def is_built_in_pass(each: ModulePass) -> bool:
    return type(each).__module__.startswith("opfuse.")


def is_built_in_rule(rule: Rule) -> bool:
    return rule.place.file.startswith(BUILT_IN_FOLDER)


@cache
def _load(module: str, file: str) -> list[Rule]:
    """Returns the rules of a file that lies beside that module."""
    package = module.rpartition(".")[0]
    text = files(package).joinpath(file).read_text(encoding="utf-8")
    return parse_rules(Source(f"{BUILT_IN_FOLDER}{package.rpartition('.')[2]}/{file}", text))


@dataclass(frozen=True)
class RulePass(FunctionPass):
    """A pass that applies the rules in the files `RULES`, which lie beside its module."""

    RULES: ClassVar[tuple[str, ...]]

    skip: tuple[str, ...] = field(default=(), metadata={"help": "the names of rules to leave out"})

    @classmethod
    def rules(cls) -> list[Rule]:
        return [rule for file in cls.RULES for rule in _load(cls.__module__, file)]

    def __post_init__(self) -> None:
        for name in self.skip:
            if name not in (known := [rule.name for rule in self.rules()]):
                raise OpfuseError(f"{self.name} has no rule '{name}'{did_you_mean(name, known)}")

    def run(self, function: func.FuncOp) -> None:
        with remembering_shapes():
            RuleSet([rule for rule in self.rules() if rule.name not in self.skip]).apply(function)
