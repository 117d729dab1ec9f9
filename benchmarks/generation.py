"""Times `model.generate` by the wall clock, on Hugging Face models with random bf16 weights.

The peer is transformers' default with a static cache, which is torch.compile with CUDA graphs.
"""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch

from benchmarks.measure import race
from benchmarks.models import _use_empty_caches, llama

PROMPT, NEW_TOKENS = 64, 128
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.95}
_ROUNDS = 5
PEER = {"cache_implementation": "static"}


def qwen() -> Any:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return Qwen2ForCausalLM(Qwen2Config(**sizes, **heads, tie_word_embeddings=True))


def qwen3() -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, tie_word_embeddings=True))


# For each model, the batch size and the settings of each case.
CASES: dict[str, tuple[Callable[[], Any], dict[str, tuple[int, dict[str, Any]]]]] = {
    "Qwen2.5-0.5B": (qwen, {"greedy": (1, {}), "sampled": (1, SAMPLED), "16 uneven prompts": (16, {})}),
    "Llama-3.2-1B": (llama, {"greedy": (1, {})}),
    "Qwen3-4B": (qwen3, {"greedy": (1, {})}),
}


def build(make: Callable[[], Any]) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("meta"):
        config = make().config
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def request(batch: int = 1) -> dict[str, Any]:
    """Returns the arguments of a `generate` of exactly NEW_TOKENS. The prompts have from PROMPT tokens down to 4."""
    tokens = torch.randint(1, 30_000, (batch, PROMPT), generator=torch.Generator().manual_seed(0))
    is_token = torch.arange(PROMPT) >= torch.arange(batch)[:, None] * PROMPT // batch
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "eos_token_id": 0, "pad_token_id": 0}
    return {"input_ids": (tokens * is_token).cuda(), "attention_mask": is_token.long().cuda(), **lengths}


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def check(model: Any, given: dict[str, Any], sequences: torch.Tensor) -> None:
    """Raises unless eager torch, fed the same tokens, rates each one within rounding of those it might choose."""
    assert sequences.shape[1] == PROMPT + NEW_TOKENS
    mask = torch.nn.functional.pad(given["attention_mask"], (0, NEW_TOKENS), value=1)
    logits = model(sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    logits = logits[:, PROMPT - 1 : -1].float()
    logits[..., given["eos_token_id"]] = logits.mean(-1)
    least = logits.topk(given.get("top_k", 1)).values[..., -1]
    shortfall = ((least - logits.gather(-1, sequences[:, PROMPT:, None])[..., 0]) / logits.std(-1)).max().item()
    assert shortfall < 0.25, f"a token's logit is {shortfall:.2f} standard deviations too low"


def _streaming_rate() -> float:
    """Returns the bytes that the card moves in a second, in a large copy."""
    source = torch.empty(1 << 30, dtype=torch.int8, device="cuda")
    return 2e6 * source.nbytes / race({"copy": torch.clone}, [(source,)])["copy"]


def _row(model: Any, batch: int, settings: dict[str, Any], streaming_rate: float) -> dict[str, object]:
    import opfuse.hf

    given = request(batch) | settings
    ways = {"opfuse": {"custom_generate": opfuse.hf.generate}, "torch.compile": PEER}
    calls = {way: partial(model.generate, **given, **extra) for way, extra in ways.items()}
    first = {way: seconds(call) for way, call in calls.items()}  # opfuse's includes torch's one-time start-up
    check(model, given, calls["opfuse"]())
    rounds = [{way: seconds(call) for way, call in calls.items()} for _ in range(_ROUNDS)]
    times = {way: min(each[way] for each in rounds) for way in ways}
    times["eager"] = min(seconds(partial(model.generate, **given)) for _ in range(2))
    weights = sum(each.nbytes for each in model.parameters())
    return {
        **{f"tokens/s, {way}": batch * NEW_TOKENS / each for way, each in times.items()},
        "speed over torch.compile": times["torch.compile"] / times["opfuse"],
        "speed over streaming": NEW_TOKENS * weights / streaming_rate / times["opfuse"],
        **{f"first call, s, {way}": each for way, each in first.items()},
    }


def _rows_of(name: str) -> list[dict[str, object]]:
    make, cases = CASES[name]
    rate, model = _streaming_rate(), build(make)
    return [{"case": f"{name}, {case}", **_row(model, *cases[case], rate)} for case in cases]


def rows(names: Iterable[str] = CASES) -> Iterator[dict[str, object]]:
    """Gives each model a new process with empty caches. Its later cases find what the earlier ones compiled."""
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), _use_empty_caches, (folder,)) as pool,
        ):
            yield from pool.submit(_rows_of, name).result()
