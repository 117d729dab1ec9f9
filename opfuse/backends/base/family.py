"""What a back end supplies for each kernel family."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Generic, cast

from xdsl.dialects import func
from xdsl.ir import Operation

from opfuse.backends.base.plan import Kernel, Plan, Spec
from opfuse.backends.base.views import View
from opfuse.dialects.kernel import KernelSpec
from opfuse.dialects.locations import error_at
from opfuse.dialects.values import element, is_index
from opfuse.support.elements import Element


@dataclass(frozen=True)
class Family(Generic[Spec]):
    """One back end's kernels for the ops that lower to one class of spec."""

    spec: type[Spec]
    source: Callable[[Any], str]  # writes the device code that is particular to one op, at compile time
    plan: Callable[[Plan, Kernel[Spec]], None]  # adds the launches for one call's sizes and layouts
    # The same for one launch that also does the work of the kernel before. It adds nothing if there is no such launch.
    plan_with_producer: Callable[[Plan, Kernel[Any], Kernel[Spec]], None] | None = None
    decodes_factors: bool = False  # for products: whether they take FP8 factors, and factors that a region computes


@dataclass(frozen=True)
class KernelLibrary:
    """All the kernels of one back end. A plug-in appends its family to `families`."""

    name: str
    families: list[Family[Any]]
    copy: Callable[[Plan, View, View], None]  # adds a launch that copies one view to another of the same shape
    elements: Collection[Element] | None = None  # those that its kernels support, if not all
    # More families, as "module:name". Each is imported when a program first needs it, which saves start-up time.
    deferred: Mapping[type[KernelSpec], str] = field(default_factory=dict)

    def check_elements(self, function: func.FuncOp) -> None:
        """Raises an error at the first op that uses an element type which the kernels lack."""
        if self.elements is None:
            return
        for op in function.walk():
            for value in (*op.operands, *op.results):
                if not is_index(value) and element(value) not in self.elements:
                    raise error_at(op, f"uses {element(value)}, which the {self.name} back end lacks")

    def family_of(self, spec: KernelSpec, op: Operation) -> Family[Any]:
        """Returns the family for the op's spec, or raises an error at the op."""
        for family in self.families:
            if family.spec is type(spec):
                return family
        if type(spec) in self.deferred:
            return cast("Family[Any]", resolve_name(self.deferred[type(spec)]))
        raise error_at(op, f"has no kernel: the {self.name} back end lacks the family '{spec.FAMILY}'")
