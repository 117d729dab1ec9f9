"""Generation with a Hugging Face model, compiled by opfuse. It needs `pip install ".[torch]" transformers`.

python examples/generate.py "The capital of France is" --check
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import opfuse.hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    caches = "paged for opfuse's own loop; the others for transformers' loop around a compiled forward"
    parser.add_argument("--cache", choices=["paged", "static", "dynamic"], default="paged", help=caches)
    parser.add_argument("--quantise", choices=["int4", "fp8", "fp8-dynamic"], help="a format for the linear layers")
    parser.add_argument("--target", default="cuda", help="cuda, which runs on the CPU if there is no card, or webgpu")
    parser.add_argument("--check", action="store_true", help="fail unless eager torch gives the same tokens")
    options = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("opfuse").setLevel(logging.INFO)  # a line for each program that is compiled

    device = "cuda" if torch.cuda.is_available() and options.target == "cuda" else "cpu"
    target = device if options.target == "cuda" else options.target
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype)).to(device)
    if options.quantise:
        sys.path.append(str(Path(__file__).parent))
        from quantised.modules import quantise

        quantise(model.base_model, options.quantise)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    request = {**prompt, "max_new_tokens": options.tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    expected = model.generate(**request, disable_compile=True)[0].tolist() if options.check else None

    if options.cache == "paged":
        request |= {"custom_generate": opfuse.hf.generate, "options": {"target": target}}
    else:  # transformers' own loop calls forward, so torch.compile(model) would compile nothing
        model.forward = torch.compile(model.forward, backend="opfuse", options={"strict": True, "target": target})
        request |= {"cache_implementation": options.cache, "disable_compile": True}

    if target != "cpu":  # the interpreter is slow enough once
        model.generate(**request)  # compiles
    start = time.perf_counter()
    tokens = model.generate(**request, streamer=TextStreamer(tokenizer))[0].tolist()
    speed = (len(tokens) - prompt.input_ids.shape[1]) / (time.perf_counter() - start)
    print(f"{speed:.1f} tokens a second on {target}{', compiling included' * (target == 'cpu')}")
    if options.check:
        if tokens != expected:
            raise SystemExit(f"eager torch gives {tokenizer.decode(expected)!r}")
        print("eager torch gives the same tokens")


if __name__ == "__main__":
    main()
