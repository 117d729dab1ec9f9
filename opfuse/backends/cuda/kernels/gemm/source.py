"""Writes the epilogue of a kernel.gemm as C++."""

from opfuse.backends.base.places import without_places
from opfuse.backends.cuda.codegen import BodyWriter, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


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
    partner = part.partner
    writer = BodyWriter(op.epilogue, part.inputs, part.results, [*part.products, *(partner.results if partner else ())])
    constants = {
        "int PRODUCTS": len(part.products),
        "int HEAD": part.head,
        "int PARTNER": part.partner_distance,
        "u32 SCATTERED": sum(1 << own for own in part.scattered),
    }
    return [
        *writer.types(),
        f"using Accumulator = {element(part.products[0])};",
        *(f"static constexpr {name} = {number};" for name, number in constants.items() if number),
        *(writer.term(partner.x) if partner else ()),
        *writer.apply(),
    ]
