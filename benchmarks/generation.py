"""Times `model.generate` by the wall clock, on Hugging Face models with random bf16 weights.

The peer is transformers' default with a static cache, which is torch.compile with CUDA graphs.
"""

import subprocess
import sys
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
_ROUNDS = 3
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


# Each case's model, batch size and settings.
CASES: dict[str, tuple[Callable[[], Any], int, dict[str, Any]]] = {
    "Qwen2.5-0.5B, greedy": (qwen, 1, {}),
    "Qwen2.5-0.5B, sampled": (qwen, 1, SAMPLED),
    "Qwen2.5-0.5B, 16 uneven prompts": (qwen, 16, {}),
    "Llama-3.2-1B, greedy": (llama, 1, {}),
    "Qwen3-4B, greedy": (qwen3, 1, {}),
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
    """Returns the bytes that the card moves in a second, in a large `x + 1`."""
    source = torch.zeros(1 << 27, device="cuda")
    return 2e6 * source.nbytes / race({"stream": lambda x: x + 1}, [(source,)], replays=5)["stream"]


_IMPORT = """
import gc, time, torch._dynamo.backends.common  # AOTAutograd, which is part of torch's tracing
gc.collect()
start = time.perf_counter()
import opfuse.frontends.torch.backend
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    """Returns the time to import our back end, which the other processes here have done before they start timing."""
    return float(subprocess.check_output([sys.executable, "-c", _IMPORT]))


def _with_opfuse(model: Any, **given: Any) -> Any:
    import opfuse.hf  # so that the first call's time includes it

    return model.generate(**given, custom_generate=opfuse.hf.generate)


def _row(case: str) -> dict[str, object]:
    make, batch, settings = CASES[case]
    model, given = build(make), request(batch) | settings
    eager = partial(model.generate, **given)
    eager(max_new_tokens=2, min_new_tokens=2)  # torch's own start-up
    calls = {"opfuse": partial(_with_opfuse, model, **given), "torch.compile": partial(eager, **PEER)}
    first = {way: seconds(call) for way, call in calls.items()}
    first["opfuse"] += import_seconds()
    check(model, given, calls["opfuse"]())
    calls["torch.compile"]()  # it records its CUDA graphs at the second call
    rounds = [{way: seconds(call) for way, call in calls.items()} for _ in range(_ROUNDS)]
    times = {way: min(each[way] for each in rounds) for way in calls}
    times["eager"] = min(seconds(eager) for _ in range(2))  # the first may build a cuDNN plan for each length
    weights = sum(each.nbytes for each in model.parameters())
    return {
        "case": case,
        **{f"tokens/s, {way}": batch * NEW_TOKENS / each for way, each in times.items()},
        "speed over torch.compile": times["torch.compile"] / times["opfuse"],
        "speed over streaming": NEW_TOKENS * weights / _streaming_rate() / times["opfuse"],
        **{f"first call, s, {way}": each for way, each in first.items()},
    }


def in_new_process(folder: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a process that keeps its caches, ours and torch's, in the folder."""
    with ProcessPoolExecutor(1, get_context("spawn"), _use_empty_caches, (folder,)) as pool:
        return pool.submit(function, *arguments).result()


def rows(cases: Iterable[str] = CASES) -> Iterator[dict[str, object]]:
    """Gives each case a new process with empty caches. A second batch size would make the peer's sizes dynamic."""
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            yield in_new_process(folder, _row, case)
