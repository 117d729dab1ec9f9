"""Times a mixture-of-experts block, from the router to the residual, through `torch.compile`.

The peer is the same function under default `torch.compile`, in which `torch._grouped_mm` does the products.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from benchmarks.measure import check, normal, race


@dataclass(frozen=True)
class Block:
    name: str
    hidden: int
    inner: int
    picks: int
    experts: int

    def weights(self) -> list[torch.Tensor]:
        """Returns the router's, and each expert's gate and up, and down, as transformers stores them."""
        shapes = (self.experts, self.hidden), (self.experts, 2 * self.inner, self.hidden)
        shapes += ((self.experts, self.hidden, self.inner),)
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5) for shape in shapes]

    def function(self) -> Callable[..., torch.Tensor]:
        picks, experts = self.picks, self.experts

        def block(x, bias, router, gate_up, down):  # type: ignore[no-untyped-def]
            scores = (x @ router.T + bias).softmax(-1, dtype=torch.float32)
            weights, ids = scores.topk(picks)
            weights = weights / weights.sum(-1, keepdim=True)
            sorted_ids, order = ids.flatten().sort()
            ends = sorted_ids.int().histc(experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
            gate, up = torch._grouped_mm(x[order // picks], gate_up.mT, ends).chunk(2, -1)
            rows = torch._grouped_mm(silu(gate) * up, down.mT, ends)
            rows = torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), picks, -1)
            return x + (rows * weights[..., None]).sum(1).to(x.dtype)

        return block

    def bias(self, is_skewed: bool) -> torch.Tensor:
        """Returns what is added to the logits. If skewed, an expert's share falls with its rank, as by Zipf's law."""
        ranks = torch.randperm(self.experts, device="cuda") + 1
        return (-ranks.log() * is_skewed).bfloat16()


QWEN, MIXTRAL = Block("Qwen3-30B-A3B", 2048, 768, 8, 128), Block("Mixtral-8x7B", 4096, 14336, 2, 8)


def check_tokens(result: torch.Tensor, reference: torch.Tensor) -> None:
    """Checks nine tokens in ten, since a near tie may send one to another expert."""
    closest = (result - reference).float().norm(dim=1).argsort()[: -(len(result) // 10) or None]
    check(result[closest], reference[closest].float(), 2e-2)


def rows() -> Iterator[dict[str, object]]:
    for block in (QWEN, MIXTRAL):
        weights = block.weights()
        for tokens in (1, 32, 4096):
            torch.compiler.reset()
            contenders = {
                name: torch.compile(block.function(), backend=backend, dynamic=False, fullgraph=True)
                for name, backend in (("opfuse", "opfuse"), ("torch.compile", "inductor"))
            }
            for is_skewed in (False, True):
                sets = [[normal(tokens, block.hidden), block.bias(is_skewed), *weights] for _ in range(8)]
                check_tokens(contenders["opfuse"](*sets[0]), block.function()(*sets[0]))
                times = race(contenders, sets, 9)
                case = f"{block.name}, {tokens} token{'s' * (tokens > 1)}{', skewed' * is_skewed}"
                yield {"case": case, **times, "speed over torch.compile": times["torch.compile"] / times["opfuse"]}
