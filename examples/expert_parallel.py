"""A mixture of experts whose tokens and experts are both sharded over ranks. Two all-to-alls move the rows.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Each rank sends each other a slab with room for all its rows, so no size depends on the routing and none is read on the
host. The spare rows belong to no expert, and are not multiplied. Each rank takes a GPU if there are enough, and
otherwise all run on the CPU, over gloo.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single
from torch.nn.functional import silu

TOKENS, WIDTH, INNER, EXPERTS, PICKS = 24, 256, 128, 8, 2


def route(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    logits, ids = (x.float() @ router.T).topk(PICKS)
    return logits.softmax(-1), ids.flatten()


def experts(rows: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Runs each row through the expert that its id names. The result for a larger id is undefined."""
    sorted_ids, order = ids.sort(stable=True)
    ends = (sorted_ids <= torch.arange(len(down), device=ids.device)[:, None]).sum(1, dtype=torch.int32)
    gate, up = torch._grouped_mm(rows[order], gate_up.mT, ends).chunk(2, -1)
    return torch.empty_like(rows).index_copy_(0, order, torch._grouped_mm(silu(gate) * up, down.mT, ends))


def combine(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return x + (rows.view(len(x), PICKS, -1) * weights[..., None]).sum(1).to(x.dtype)


def unsharded_block(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights, ids = route(x, router)
    return combine(x, experts(x.repeat_interleave(PICKS, 0), ids, gate_up, down), weights)


def sharded_block(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Takes this rank's tokens and experts."""
    own, (weights, ids) = len(down), route(x, router)
    owners, ranks = ids // own, torch.arange(EXPERTS // own, device=x.device)[:, None]
    sent_ids = torch.where(owners == ranks, ids % own, own).flatten()
    sent_rows = x.repeat_interleave(PICKS, 0).repeat(len(ranks), 1)
    rows, local_ids = (all_to_all_single(each, None, None, dist.group.WORLD) for each in (sent_rows, sent_ids))
    returned = all_to_all_single(experts(rows, local_ids, gate_up, down), None, None, dist.group.WORLD)
    return combine(x, returned[owners * len(ids) + torch.arange(len(ids), device=x.device)], weights)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # so that every rank makes the same weights
    x, router = torch.randn(ranks * TOKENS, WIDTH).bfloat16().to(device), torch.randn(EXPERTS, WIDTH).to(device) / 16
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    stacks = [(torch.randn(shape) * shape[2] ** -0.5).bfloat16().to(device) for shape in shapes]

    compiled = torch.compile(sharded_block, backend="opfuse", fullgraph=True, options={"strict": True})
    result = compiled(x.chunk(ranks)[rank], router, *(each.chunk(ranks)[rank] for each in stacks))
    torch.testing.assert_close(result, unsharded_block(x, router, *stacks).chunk(ranks)[rank], rtol=2e-2, atol=2e-2)
    print(f"rank {rank} of {ranks}, on {device}, matches the unsharded block\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
