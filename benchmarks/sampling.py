"""Times top-p sampling, top-k and sort against torch, on rows of f32 logits as long as a vocabulary, and others."""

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
    """Returns the probabilities in descending order, zeroed outside the top-p set, and their token ids."""
    probs, tokens = logits.softmax(-1).sort(descending=True)
    return probs.masked_fill(probs.cumsum(-1) - probs >= TOP_P, 0), tokens


def _torch_sample(logits: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    probs, tokens = _nucleus(logits)
    return tokens.gather(-1, (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True))


def _row(case: str, ours: Contender, peer: Contender, sets: list[Inputs]) -> dict[str, object]:
    times = race({"opfuse": ours, "torch": peer}, sets)
    return {"case": case, **times, "speed over torch": times["torch"] / times["opfuse"]}


def _sample(batch: int) -> dict[str, object]:
    program, ones = opfuse.compile(SAMPLE, target="sm_90a"), torch.ones(batch, device="cuda")
    settings = torch.rand_like(ones), ones, 0 * ones.int(), TOP_P * ones
    sets = input_sets(lambda: [normal(batch, VOCABULARY, scale=3, dtype=torch.float32), *settings])
    probs, tokens = _nucleus(sets[0][0].double())
    running = torch.zeros_like(probs).scatter(-1, tokens, probs).cumsum(-1)
    expected = torch.searchsorted(running, settings[0][:, None] * running[:, -1:], right=True)[:, 0]
    assert (program(*sets[0]) == expected).float().mean() >= 0.95  # rounding may move a few draws to another token
    return _row(f"top-p sampling, {batch} x {VOCABULARY}", program, _torch_sample, sets)


def _rank(name: str, text: str, peer: Contender, batch: int, length: int = VOCABULARY) -> dict[str, object]:
    program = opfuse.compile(text, target="sm_90a")
    sets = input_sets(lambda: [normal(batch, length, scale=3, dtype=torch.float32)])
    values, indices = program(*sets[0])
    assert torch.equal(values, peer(*sets[0])[0]) and torch.equal(sets[0][0].gather(-1, indices.long()), values)
    return _row(f"{name}, {batch} x {length}", program, peer, sets)


def rows() -> Iterator[dict[str, object]]:
    yield from (_sample(batch) for batch in (1, 64))
    yield from (_rank("top 50", TOP_50, lambda x: x.topk(50), batch) for batch in (1, 64))
    yield from (_rank("sort", SORT, lambda x: x.sort(descending=True), batch) for batch in (1, 64))
    for shape in ((1, 2**24), (1, 10**6), (4096, 4096), (65536, 100)):
        yield _rank("sort", SORT, lambda x: x.sort(descending=True), *shape)
    yield from (_rank("top 50", TOP_50, lambda x: x.topk(50), *shape) for shape in ((1, 10**7), (4096, 1024)))
