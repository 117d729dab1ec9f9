"""Writes the epilogue of a kernel.gemm as C++."""

from opfuse.backends.cuda.assemble import without_places
from opfuse.backends.cuda.codegen import BodyWriter, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


def body_name(op: kernel.GemmOp, part: kernel.Part) -> str:
    return "Body" if op.separate is None else f"Body{part.products[0].index}"


def scattered(op: kernel.GemmOp, part: kernel.Part) -> list[int]:
    return [own for own, number in enumerate(part.results) if op.scatter_target(number) is not None]


def _partner(op: kernel.GemmOp, part: kernel.Part) -> kernel.PartnerOp | None:
    needed = {op.yielded[number] for number in part.results}
    for inner in reversed(op.block.ops) if part.head else ():
        if not needed.isdisjoint(inner.results):
            if isinstance(inner, kernel.PartnerOp):
                return inner
            needed.update(inner.operands)
    return None


def partner_distance(op: kernel.GemmOp, part: kernel.Part) -> int:
    partner = _partner(op, part)
    return 0 if partner is None else part.head // 2 if partner.interleaved is None else 1


def epilogues_source(op: kernel.GemmOp) -> str:
    """Equal parts, such as Q's and K's, are one type, and so compile once."""
    texts, first_with = [], dict[str, str]()
    for part in op.parts():
        name, members = body_name(op, part), _epilogue_members(op, part)
        first = first_with.setdefault(without_places("\n".join(members)), name)
        texts.append(struct(f"{name} : PlainEpilogue", op, members) if first == name else f"using {name} = {first};")
    return "\n".join(texts)


def _epilogue_members(op: kernel.GemmOp, part: kernel.Part) -> list[str]:
    partner = _partner(op, part)
    writer = BodyWriter(op, part.inputs, part.results, [*part.products, *(partner.results if partner else ())])
    constants = {
        "int PRODUCTS": len(part.products),
        "int HEAD": part.head,
        "int PARTNER": partner_distance(op, part),
        "u32 SCATTERED": sum(1 << own for own in scattered(op, part)),
    }
    return [
        *writer.types(),
        f"using Factor = {element(op.a)};",
        f"using Product = {element(part.products[0])};",
        *(f"static constexpr {name} = {number};" for name, number in constants.items() if number),
        *(writer.term(partner.x) if partner else ()),
        *writer.apply(),
    ]
