"""A transformer layer sharded over ranks. torch.distributed does the collectives, and opfuse what lies between.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Each rank takes a GPU if there are enough, and otherwise all run on the CPU, over gloo.
"""

import logging
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.nn import functional

WIDTH, HEAD, HIDDEN = 256, 32, 512
# The shape of each weight, and the axis along which it is sharded.
WEIGHTS = {
    "q": ((WIDTH, WIDTH), 0),
    "k": ((WIDTH, WIDTH), 0),
    "v": ((WIDTH, WIDTH), 0),
    "out": ((WIDTH, WIDTH), 1),
    "gate": ((HIDDEN, WIDTH), 0),
    "up": ((HIDDEN, WIDTH), 0),
    "down": ((WIDTH, HIDDEN), 1),
}


def layer(x: torch.Tensor, w: dict[str, torch.Tensor], total: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    normed = functional.rms_norm(x, [WIDTH], eps=1e-6)
    q, k, v = ((normed @ w[name].T).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in "qkv")
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + total(attended.transpose(1, 2).flatten(2) @ w["out"].T)
    normed = functional.rms_norm(x, [WIDTH], eps=1e-6)
    return x + total((functional.silu(normed @ w["gate"].T) * (normed @ w["up"].T)) @ w["down"].T)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    logging.basicConfig(format=f"rank {rank}: %(message)s")
    logging.getLogger("opfuse").setLevel(logging.INFO)

    torch.manual_seed(0)  # so that every rank makes the same weights
    x = torch.randn(2, 24, WIDTH).to(device)
    whole = {name: (torch.randn(shape) * shape[1] ** -0.5).to(device) for name, (shape, _) in WEIGHTS.items()}
    shard = {name: whole[name].chunk(ranks, axis)[rank].contiguous() for name, (_, axis) in WEIGHTS.items()}

    compiled = torch.compile(layer, backend="opfuse", options={"strict": True})
    result = compiled(x, shard, lambda part: all_reduce(part, "sum", dist.group.WORLD))
    torch.testing.assert_close(result, layer(x, whole, lambda part: part), rtol=1e-4, atol=1e-4)
    print(f"rank {rank} of {ranks}, on {device}, matches the unsharded layer\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
