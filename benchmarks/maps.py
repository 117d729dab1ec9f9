"""Times norms, softmax and a transposing copy on 256 MB tensors.

The baseline, "streaming", is an elementwise torch kernel that reads and writes as many bytes.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

import opfuse
from benchmarks.measure import check, input_sets, normal, race

PROGRAM = """
!t = tensor<?x?x{element}>
!row = tensor<?x{element}>
func.func @main(%x: !t, %y: !t, %weight: !row) -> !t {{
  %sum = opf.add %x, %y : (!t, !t) -> !t
  %out = opf.{op} -> !t
  return %out : !t
}}
"""

CASES = {  # the opf op, the same computation in torch, and whether it reads y as well as x
    "add + RMS norm": (
        "rms_norm %sum, %weight {eps = 1.0e-5} : (!t, !row)",
        lambda x, y, weight: functional.rms_norm(x + y, weight.shape, weight, 1e-5),
        True,
    ),
    "layer norm": (
        "layer_norm %x, %weight, %weight {eps = 1.0e-5} : (!t, !row, !row)",
        lambda x, y, weight: functional.layer_norm(x, weight.shape, weight, weight),
        False,
    ),
    "softmax": ("softmax %x {axis = -1} : (!t)", lambda x, y, weight: x.softmax(-1), False),
    "transposing copy": ("transpose %x {perm = [1, 0]} : (!t)", lambda x, y, weight: x.T.contiguous(), False),
}
DTYPES = {"bf16": (torch.bfloat16, 2e-2), "f32": (torch.float32, 2e-5)}


def _case(name: str, element: str, length: int = 4096) -> dict[str, object]:
    (op, peer, reads_both), (dtype, tolerance) = CASES[name], DTYPES[element]
    program, shape = opfuse.compile(PROGRAM.format(op=op, element=element)), (2**28 // dtype.itemsize // length, length)
    sets = input_sets(lambda: [normal(*shape, dtype=dtype), normal(*shape, dtype=dtype), normal(length, dtype=dtype)])
    check(program(*sets[0]), peer(*(tensor.float() for tensor in sets[0])), tolerance)
    times = race({"opfuse": program, "torch": peer, "streaming": lambda x, y, _: x + (y if reads_both else 1)}, sets)
    case = f"{name}, {shape[0]} x {length} {element}"
    return {"case": case, **times, "speed over streaming": times["streaming"] / times["opfuse"]}


def rows() -> Iterator[dict[str, object]]:
    yield from (_case(name, element) for name in CASES for element in DTYPES)
