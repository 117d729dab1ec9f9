"""Top-p sampling, top-k and sort of a vocabulary's f32 logits, against torch."""

from collections.abc import Iterator

import torch

import opfuse
from benchmarks.measure import Contender, Inputs, input_sets, normal, race

SAMPLE = """
!row = tensor<?xf32>
func.func @main(%logits: tensor<?x?xf32>, %u: !row, %temperature: !row, %k: tensor<?xi32>, %p: !row) -> tensor<?xi32> {
  %0 = opf.sample %logits, %u, %temperature, %k, %p
      : (tensor<?x?xf32>, !row, !row, tensor<?xi32>, !row) -> tensor<?xi32>
  return %0 : tensor<?xi32>
}
"""

RANK = """
func.func @main(%x: tensor<?x?xf32>) -> (tensor<?x{1}xf32>, tensor<?x{1}xi32>) {{
  %0, %1 = opf.{0} : (tensor<?x?xf32>) -> (tensor<?x{1}xf32>, tensor<?x{1}xi32>)
  return %0, %1 : tensor<?x{1}xf32>, tensor<?x{1}xi32>
}}
"""
TOP_50, SORT = RANK.format("topk %x {k = 50}", 50), RANK.format("sort %x {axis = -1, descending}", "?")
VOCABULARY, TOP_P = 128256, 0.9


def _nucleus(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The kept masses, likeliest first, and their tokens."""
    masses, tokens = logits.softmax(-1).sort(descending=True)
    return masses.masked_fill(masses.cumsum(-1) - masses >= TOP_P, 0), tokens


def _torch_sample(logits: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    masses, tokens = _nucleus(logits)
    return tokens.gather(-1, (masses / torch.empty_like(masses).exponential_()).argmax(-1, keepdim=True))


def _row(case: str, ours: Contender, peer: Contender, sets: list[Inputs]) -> dict[str, object]:
    times = race({"opfuse": ours, "torch": peer}, sets)
    return {"case": case, **times, "speed over torch": times["torch"] / times["opfuse"]}


def _sample(batch: int) -> dict[str, object]:
    program, ones = opfuse.compile(SAMPLE, target="sm_90a"), torch.ones(batch, device="cuda")
    settings = torch.rand_like(ones), ones, 0 * ones.int(), TOP_P * ones
    sets = input_sets(lambda: [normal(batch, VOCABULARY, scale=3, dtype=torch.float32), *settings])
    masses, tokens = _nucleus(sets[0][0].double())
    running = torch.zeros_like(masses).scatter(-1, tokens, masses).cumsum(-1)
    expected = torch.searchsorted(running, settings[0][:, None] * running[:, -1:], right=True)[:, 0]
    assert (program(*sets[0]) == expected).float().mean() >= 0.95  # the rest may sit on a rounding boundary
    return _row(f"top-p sampling, {batch} x {VOCABULARY}", program, _torch_sample, sets)


def _rank(name: str, text: str, peer: Contender, batch: int) -> dict[str, object]:
    program = opfuse.compile(text, target="sm_90a")
    sets = input_sets(lambda: [normal(batch, VOCABULARY, scale=3, dtype=torch.float32)])
    values, indices = program(*sets[0])
    assert torch.equal(values, peer(*sets[0])[0]) and torch.equal(sets[0][0].gather(-1, indices.long()), values)
    return _row(f"{name}, {batch} x {VOCABULARY}", program, peer, sets)


def rows() -> Iterator[dict[str, object]]:
    yield from (_sample(batch) for batch in (1, 64))
    yield from (_rank("top 50", TOP_50, lambda x: x.topk(50), batch) for batch in (1, 64))
    yield from (_rank("sort", SORT, lambda x: x.sort(descending=True), batch) for batch in (1, 64))
