"""Writes the epilogue of a kernel.gemm as C++."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.backends.base.places import without_places
from opfuse.backends.cuda.codegen import BodyWriter, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


class _EpilogueWriter(BodyWriter):
    """Writes one part's functions. They find the results of its folds in the point."""

    def __init__(self, op: kernel.GemmOp, part: kernel.Part) -> None:
        given = [*part.products, *(part.partner.results if part.partner else ())]
        super().__init__(op.epilogue, part.inputs, part.results, given)
        self._folds = part.folds

    def statements(self, wanted: Sequence[SSAValue]) -> list[str]:
        sums = (f"[[maybe_unused]] {self.declare(x.result)} = at.sums.at[{at}];" for at, x in enumerate(self._folds))
        return [*sums, *super().statements(wanted)]

    def summand(self, number: int) -> list[str]:
        x = self._folds[number].x
        lines = [*self.statements([x]), f"return {self.names[x]};"]
        head, *rest = self._function("auto summand", self.given[:1], lines)
        return [head.replace("(Point&", f"(Constant<{number}>, Point&"), *rest]


def body_name(part: int) -> str:
    return f"Body{part or ''}"


def epilogues_source(op: kernel.GemmOp) -> str:
    """Returns a C++ Body for each part. Equal parts, such as Q's and K's, share one type, and so compile once."""
    texts, first_with = [], dict[str, str]()
    for number, part in enumerate(op.parts()):
        name, members = body_name(number), _epilogue_members(op, part)
        first = first_with.setdefault(without_places("\n".join(members)), name)
        texts.append(struct(f"{name} : EpilogueDefaults", op, members) if first == name else f"using {name} = {first};")
    return "\n".join(texts)


def _epilogue_members(op: kernel.GemmOp, part: kernel.Part) -> list[str]:
    partner, writer = part.partner, _EpilogueWriter(op, part)
    constants = {
        "int PRODUCTS": len(part.products),
        "int HEAD": part.head,
        "int PARTNER": part.partner_distance,
        "int FOLDS": len(part.folds),
        "u32 SCATTERED": sum(1 << own for own in part.scattered),
    }
    return [
        *writer.types(),
        f"using Accumulator = {element(part.products[0])};",
        *(f"static constexpr {name} = {number};" for name, number in constants.items() if number),
        *(line for number in range(len(part.folds)) for line in writer.summand(number)),
        *(writer.term(partner.x) if partner else ()),
        *writer.apply(),
    ]
