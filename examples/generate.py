"""Greedy generation with a Hugging Face model, compiled by opfuse. It needs `pip install ".[torch]" transformers`.

python examples/generate.py "The capital of France is" --check
"""

import argparse
import logging

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--cache", choices=["static", "dynamic"], default="static")
    parser.add_argument("--target", default="cuda", help="cuda, which runs on the CPU if there is no card, or webgpu")
    parser.add_argument("--check", action="store_true", help="fail unless eager torch gives the same tokens")
    options = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("opfuse").setLevel(logging.INFO)  # a line for each graph that is compiled

    device = "cuda" if torch.cuda.is_available() and options.target == "cuda" else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype)).to(device)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)

    def generate() -> list[int]:
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        # With a static cache, transformers would otherwise compile the model itself, with the default back end.
        return model.generate(**prompt, **settings, cache_implementation=options.cache, disable_compile=True)[
            0
        ].tolist()

    expected = generate() if options.check else None
    # generate() calls forward, so torch.compile(model) would compile nothing.
    model.forward = torch.compile(model.forward, backend="opfuse", options={"strict": True, "target": options.target})
    tokens = generate()
    print(tokenizer.decode(tokens))
    if options.check:
        if tokens != expected:
            raise SystemExit(f"eager torch gives {tokenizer.decode(expected)!r}")
        print("eager torch gives the same tokens")


if __name__ == "__main__":
    main()
