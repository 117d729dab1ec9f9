"""Hugging Face models compile whole, fuse as they should, and give eager torch's results."""

import copy
import runpy
import sys

import numpy as np
import pytest

import opfuse
from opfuse.cli import run as run_command
from opfuse.dialects import kernel
from opfuse.dialects.values import static_shape
from tests.frontends.decoders import downloaded
from tests.programs import ROOT

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

LAYERS, WIDTH = 2, 64
SIZES = {"vocab_size": 99, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": GROUPED,
    "gpt2": {},
    "bert": {"intermediate_size": 96},
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gpt_neox": {"intermediate_size": 96},
    "roberta": {"intermediate_size": 96},
}


def tiny(name, device, attention="sdpa"):
    config = transformers.AutoConfig.for_model(
        name, **SIZES, **CONFIGS[name], bos_token_id=0, eos_token_id=0, pad_token_id=1
    )
    family = transformers.AutoModel if "bert" in name else transformers.AutoModelForCausalLM
    return family.from_config(config, attn_implementation=attention).to(device).eval()


def batch(rows, length, device):
    """The first row is padded on the left, so that its first queries see no key, and the second on the right."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, :2] = mask[1:2, -3:] = 0
    return {"input_ids": torch.randint(2, 99, (rows, length)).to(device), "attention_mask": mask.to(device)}


def error(result, reference):
    return ((result.double() - reference).norm() / reference.norm()).item()


def residuals_in_products(program):
    def is_residual(value):
        return static_shape(value)[-1:] == (WIDTH,) and len(static_shape(value)) > 1

    products = (op for op in program.module.walk() if isinstance(op, kernel.GemmOp))
    return sum(any(map(is_residual, op.epilogue.pointwise_inputs())) for op in products)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@pytest.mark.sampled
def test_padded_batches_of_changing_sizes(compiler, name, attention):
    model = tiny(name, compiler.device, attention)
    compiled = compiler(model.forward)
    for rows, length in ((2, 7), (3, 9), (4, 12)):
        inputs = batch(rows, length, compiler.device)
        assert error(compiled(**inputs)[0], model(**inputs)[0].double()) < 2e-5
        assert compiler.kernels()["attention"] == LAYERS and residuals_in_products(compiler.calls[-1]) == 2 * LAYERS
    assert (len(compiler.calls), len(compiler.programs)) == (3, 2)


@pytest.mark.parametrize("name, length", [("llama", 20), ("llama", 1), ("gpt2", 20), ("bert", 20)])
@pytest.mark.sampled
def test_one_sequence_in_bf16_has_at_most_twice_the_error_of_torch(compiler, name, length):
    model, tokens = tiny(name, compiler.device).bfloat16(), torch.randint(99, (1, length)).to(compiler.device)
    reference = copy.deepcopy(model).double()(tokens)[0]
    assert error(compiler(model)(tokens)[0], reference) <= 2 * error(model(tokens)[0], reference)
    assert compiler.kernels()["gemm"] <= 4 * LAYERS + 2 and residuals_in_products(compiler.calls[0]) == 2 * LAYERS


def test_with_dynamic_true_even_the_scale_is_an_argument(compiler):
    model, inputs = tiny("gpt2", compiler.device, "eager"), batch(2, 7, compiler.device)
    assert error(compiler(model, dynamic=True)(**inputs)[0], model(**inputs)[0].double()) < 2e-5
    assert compiler.kernels()["attention"] == LAYERS and len(compiler.calls) == 1


@pytest.mark.parametrize("name", list(CONFIGS)[3:])
def test_relatives(compiler, name):
    model, inputs = tiny(name, compiler.device), batch(2, 7, compiler.device)
    assert error(compiler(model)(**inputs)[0], model(**inputs)[0].double()) < 2e-5
    assert compiler.kernels()["attention"] == LAYERS


@pytest.mark.parametrize(
    "name, cache, graphs", [("llama", "static", 2), ("llama", "dynamic", 3), ("gpt2", "dynamic", 3)]
)
def test_decoding_does_not_recompile(compiler, name, cache, graphs):
    model, inputs = tiny(name, compiler.device), batch(2, 7, compiler.device)
    inputs["attention_mask"][1] = 1
    inputs |= {"cache_implementation": cache, "min_new_tokens": 12, "max_new_tokens": 12, "disable_compile": True}
    expected = model.generate(**inputs)
    model.forward = compiler(model.forward)
    assert torch.equal(model.generate(**inputs), expected)
    assert (len(compiler.calls), len(compiler.programs)) == (12, graphs)
    assert len(compiler.calls[-1]._donations) >= 2 * LAYERS * (cache == "static")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_weights_give_eagers_tokens(compiler, name, monkeypatch, capsys):
    if (compiler.device == "cuda") != torch.cuda.is_available():
        pytest.skip("the example takes the GPU if there is one")
    folder = downloaded(name)
    monkeypatch.setattr(sys, "argv", ["generate.py", "--model", folder, "--tokens", "4", "--check"])
    runpy.run_path(ROOT / "examples" / "generate.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "the same tokens" in printed and "tokens a second" in printed and compiler.calls


def test_from_torch_gives_a_module_and_weights_for_the_commands(tmp_path, capsys):
    from safetensors.torch import save_file

    model, inputs = tiny("llama", "cpu").bfloat16(), batch(2, 7, "cpu")
    module, weights = opfuse.from_torch(model, [inputs["input_ids"]], {"attention_mask": inputs["attention_mask"]})
    assert "%model.layers.1.mlp.up_proj.weight:" in str(module) and weights.keys() >= model.state_dict().keys()
    logits = opfuse.compile(module, target="cpu")(**inputs, **weights)
    assert error(logits, model(**inputs).logits.detach().double()) < 2e-2

    (tmp_path / "model.mlir").write_text(str(module))
    save_file(weights, tmp_path / "model.safetensors")
    np.savez(tmp_path / "batch.npz", **{name: each.numpy() for name, each in inputs.items()})
    files = [
        "--weights",
        tmp_path / "model.safetensors",
        "--weights",
        tmp_path / "batch.npz",
        "-o",
        tmp_path / "out.npz",
    ]
    assert run_command.main(list(map(str, [tmp_path / "model.mlir", "--target", "cpu", *files]))) == 0
    assert np.array_equal(np.load(tmp_path / "out.npz")["result0"], logits.float().numpy())
    assert "random" not in capsys.readouterr().err


def test_from_torch_donates_a_buffer_that_the_model_updates():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 10

    module, weights = opfuse.from_torch(Counter(), torch.ones(2))
    program = opfuse.compile(module, target="cpu")
    assert [program(torch.ones(2), **weights)[-1].tolist() for _ in range(2)] == [[10, 10], [20, 20]]


def test_from_torch_warns_of_an_update_that_is_not_in_place():
    with pytest.warns(UserWarning, match="cannot update 'y' in place: copy result 1 into it"):
        module, _ = opfuse.from_torch(lambda x, y: y.copy_(x.add_(1)).sum(), [torch.ones(2), torch.ones(2)])
    assert opfuse.compile(module, target="cpu")(torch.ones(2), torch.ones(2))[1].tolist() == [2, 2]


def test_from_torch_keeps_parameters_apart_that_have_the_same_example():
    x = torch.ones(1)
    module, _ = opfuse.from_torch(lambda a, b, c: a + 10 * b + 100 * c, [x, x], {"c": x})
    assert opfuse.compile(module, target="cpu")(x, 2 * x, 3 * x).item() == 321


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.atan(), r"^error: opfuse cannot compile aten\.atan"),
        (lambda x: x @ x[:1], "torch.export cannot trace the model"),
    ],
)
def test_from_torch_says_what_it_cannot_do(function, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.from_torch(function, [torch.ones(3, 3)])


def test_from_torch_gives_weights_that_safetensors_can_save(tmp_path):
    from safetensors.torch import load_file, save_file

    class Views(torch.nn.Module):
        def __init__(self):
            super().__init__()
            fused = torch.randn(4, 3)
            self.transposed, self.plain = torch.nn.Parameter(torch.randn(3, 2).T), torch.nn.Parameter(torch.randn(2, 3))
            self.top, self.bottom, self.alias = map(torch.nn.Parameter, (fused[:2], fused[2:], self.plain.data))
            self.register_buffer("expanded", torch.randn(3).expand(2, 3))

        def forward(self, x):
            return x * self.transposed + self.plain * self.top - self.bottom * self.alias + self.expanded

    model, x = Views(), torch.randn(2, 3)
    module, weights = opfuse.from_torch(model, [x])
    save_file(weights, tmp_path / "model.safetensors")
    result = opfuse.compile(module, target="cpu")(x, **load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(result, model(x))
