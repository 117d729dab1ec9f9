"""Times Hugging Face models, with random bf16 weights, under torch.compile with opfuse and with Inductor."""

import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch

from benchmarks.measure import race
from opfuse.frontends.torch.backend import backend

PROMPT, SPARE_SLOTS = 2048, 256  # each timed decode step fills one more slot of the KV cache

# Takes a model and its forward function, compiled or not. Returns a function that runs one step and gives its output.
Job = Callable[[Any, Callable[..., Any]], Callable[[], torch.Tensor]]


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True, max_position_embeddings=4096))


def bert() -> Any:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig())


def vit() -> Any:
    from transformers import ViTConfig, ViTModel

    return ViTModel(ViTConfig(num_hidden_layers=4))


def t5() -> Any:
    from transformers import T5Config, T5EncoderModel

    return T5EncoderModel(T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=4))


def modern_bert() -> Any:
    from transformers import ModernBertConfig, ModernBertModel

    return ModernBertModel(ModernBertConfig(num_hidden_layers=3))


def qwen3() -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 4, "vocab_size": 32000}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128))


def gemma3() -> Any:
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 6, "vocab_size": 32000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    return Gemma3ForCausalLM(Gemma3TextConfig(**sizes, **heads, sliding_window=1024))


def qwen3_experts() -> Any:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 2, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **heads, num_experts=128, norm_topk_prob=True))


def gpt_oss() -> Any:
    from transformers import GptOssConfig, GptOssForCausalLM

    return GptOssForCausalLM(GptOssConfig(num_hidden_layers=2, num_local_experts=32, vocab_size=32000))


def resnet() -> Any:
    from transformers import ResNetConfig, ResNetModel

    return ResNetModel(ResNetConfig())


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(30_000, shape, generator=torch.Generator().manual_seed(0)).cuda()


def prefill(model: Any, forward: Callable[..., Any]) -> Callable[[], torch.Tensor]:
    tokens = _tokens(1, PROMPT)
    return lambda: forward(tokens).logits


def next_token(model: Any, forward: Callable[..., Any], length: int = PROMPT) -> Callable[[], torch.Tensor]:
    tokens = _tokens(1, length)
    return lambda: forward(tokens, logits_to_keep=1).logits


def decode(
    model: Any, forward: Callable[..., Any], length: int = PROMPT, slots: int = PROMPT + SPARE_SLOTS
) -> Callable[[], torch.Tensor]:
    from transformers import StaticCache

    cache, token = StaticCache(config=model.config, max_cache_len=slots), _tokens(1, 1)
    model(_tokens(1, length), past_key_values=cache, logits_to_keep=1)
    return lambda: forward(token, past_key_values=cache).logits


def encode(model: Any, forward: Callable[..., Any], batch: int = 32, length: int = 512) -> Callable[[], torch.Tensor]:
    """The texts' lengths fall evenly, from the whole length to half of it."""
    tokens = _tokens(batch, length)
    mask = (torch.arange(length) < length - length // (2 * batch) * torch.arange(batch)[:, None]).long().cuda()
    return lambda: forward(tokens, attention_mask=mask).last_hidden_state


def see(model: Any, forward: Callable[..., Any]) -> Callable[[], torch.Tensor]:
    images = torch.randn(64, 3, 224, 224, generator=torch.Generator().manual_seed(0)).bfloat16().to("cuda", model.dtype)
    return lambda: forward(images).last_hidden_state


CASES: dict[str, tuple[Callable[[], Any], Job]] = {
    "Llama-3.2-1B, prefill of 2048": (llama, prefill),
    "Llama-3.2-1B, decode at batch 1": (llama, decode),
    "BERT-base, 32 x 512, padded": (bert, encode),
    "ViT-base, 4 layers, 64 images": (vit, see),
    "T5-base encoder, 4 layers, 32 x 512, padded": (t5, encode),
    "ModernBERT-base, 3 layers, 8 x 2048, padded": (modern_bert, partial(encode, batch=8, length=2048)),
    "Qwen3-8B, 4 layers, prefill of 2048": (qwen3, next_token),
    "Gemma3-4B, 6 layers, prefill of 8192": (gemma3, partial(next_token, length=8192)),
    "Qwen3-30B-A3B, 2 layers, prefill of 2048": (qwen3_experts, next_token),
    "Qwen3-30B-A3B, 2 layers, decode at batch 1": (qwen3_experts, partial(decode, length=1024, slots=4096)),
    "gpt-oss-20b, 2 layers, prefill of 2048": (gpt_oss, next_token),
    "ResNet-50, 64 images": (resnet, see),
}


def _error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return ((result.float() - reference).norm() / reference.norm()).item()


@torch.no_grad()
def prepare(case: str) -> tuple[dict[str, Callable[[], torch.Tensor]], dict[str, object]]:
    """Compiles a case with each back end. Returns the calls to time, and the compile times and opfuse's error.

    opfuse compiles first, so its time includes torch's one-time start-up. Errors are relative to eager torch in f32.
    """
    make, job = CASES[case]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = make().bfloat16().eval()
    exact = copy.deepcopy(model).float()
    reference = job(exact, exact)()
    eager_error = _error(job(model, model)(), reference)
    calls, figures = {}, dict[str, object]()
    ours = {"backend": backend, "options": {"strict": make is not resnet}}  # most of its convolutions stay in torch
    for name, options in (("opfuse", ours), ("torch.compile", {})):
        calls[name] = job(model, torch.compile(model.forward, **options))
        start = time.perf_counter()
        result = calls[name]()
        torch.cuda.synchronize()
        figures[f"cold compile, s, {name}"] = time.perf_counter() - start
        if name == "opfuse":
            figures["error over eager's"] = ratio = _error(result, reference) / eager_error
            assert ratio <= 2, f"{ratio:.2f} times the error of eager torch"
    return calls, figures


@torch.no_grad()
def _row(case: str) -> dict[str, object]:
    calls, figures = prepare(case)
    times = race(calls, [()])
    return {"case": case, **times, "speed over torch.compile": times["torch.compile"] / times["opfuse"], **figures}


def _use_empty_caches(folder: str) -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    for name in ("OPFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = os.path.join(folder, name)


def rows() -> Iterator[dict[str, object]]:
    for case in CASES:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), _use_empty_caches, (folder,)) as pool,
        ):
            yield pool.submit(_row, case).result()
