"""The base classes of passes, and helpers that several passes use."""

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
from opfuse.text.foreign import importer_of
from opfuse.text.module import first_foreign, functions


@builder
def with_operand(rewrite: Rewrite, old: SSAValue, new: SSAValue) -> SSAValue:
    """Inserts a copy of the matched op that has `new` in place of its operand `old`, and returns its first result."""
    root = rewrite.root
    operands = [new if operand is old else operand for operand in root.operands]
    copy = root.create(operands=operands, result_types=root.result_types, properties=root.properties)
    return rewrite.insert(copy).results[0]


def expect_imported(module: ModuleOp) -> None:
    """Raises if the module still holds StableHLO or linalg, which only their importers understand."""
    if (foreign := first_foreign(module)) is not None:
        raise error_at(foreign, f"is not in opf: run {importer_of(foreign)} first")


class FunctionPass(ModulePass):
    """A pass that rewrites each function on its own. It skips a module that lower-to-cuda has already lowered."""

    SPANS_LAYERS: ClassVar[bool] = False  # whether it combines distant ops, and so must see all of a model's layers

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if launch.VERSION_STAMP in op.attributes:  # lowered tensors are mutable buffers, so rewrites are unsafe
            return
        expect_imported(op)
        for function in functions(op):
            self.run(function)

    @abstractmethod
    def run(self, function: func.FuncOp) -> None: ...


def is_built_in_pass(pass_: ModulePass) -> bool:
    """Whether opfuse defines the pass, as opposed to a user or a plug-in."""
    return type(pass_).__module__.startswith("opfuse.")


def is_built_in_rule(rule: Rule) -> bool:
    """Whether the rule comes from one of opfuse's own .rules files."""
    return rule.place.file.startswith(BUILT_IN_FOLDER)


@cache
def load_built_in_rules(module: str, file: str) -> list[Rule]:
    """Returns the rules of a .rules file in the same folder as the Python module `module`."""
    package = module.rpartition(".")[0]
    text = files(package).joinpath(file).read_text(encoding="utf-8")
    return parse_rules(Source(f"{BUILT_IN_FOLDER}{package.rpartition('.')[2]}/{file}", text))


@dataclass(frozen=True)
class RulePass(FunctionPass):
    """A pass that applies rewrite rules until none fits. `RULES` names its .rules files, in its module's folder."""

    RULES: ClassVar[tuple[str, ...]]

    skip: tuple[str, ...] = field(default=(), metadata={"help": "the names of rules to leave out"})

    @classmethod
    def rules(cls) -> list[Rule]:
        """Returns the pass's rules, in the order in which they are tried."""
        return [rule for file in cls.RULES for rule in load_built_in_rules(cls.__module__, file)]

    def __post_init__(self) -> None:
        for name in self.skip:
            if name not in (known := [rule.name for rule in self.rules()]):
                raise OpfuseError(f"{self.name} has no rule '{name}'{did_you_mean(name, known)}")

    def run(self, function: func.FuncOp) -> None:
        with remembering_shapes():
            RuleSet([rule for rule in self.rules() if rule.name not in self.skip]).apply(function)
