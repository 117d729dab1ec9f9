"""The torch back end with its options, `from_torch` and `from_jax`."""

import logging

import pytest

import opfuse

from .support import assert_same, stored


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch
    torch.compiler.reset()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch, usable_targets):
    if request.param == "cuda" and not ("cuda" in usable_targets and torch.cuda.is_available()):
        pytest.skip("needs a GPU and a CUDA build of torch")
    return request.param


def layer(x, w):
    return (x @ w).relu()


def test_every_option_of_the_back_end(torch, device, caplog):
    x, w, remarks = torch.randn(4, 8, device=device), torch.randn(8, 8, device=device), []
    options = {"strict": True, "target": device, "autotune": True, "graph": True, "tf32": False}
    options |= {"rules": "rule drop_relu { match out = relu(x) emit x }", "remarks": remarks.append}
    with caplog.at_level(logging.DEBUG, "opfuse"):
        result = torch.compile(layer, backend="opfuse", options=options)(x, w)
    assert_same(result.cpu().numpy(), x.cpu().numpy() @ w.cpu().numpy())
    assert any("test_frontends.py" in line and "[matmul_to_gemm]" in line for line in remarks)
    logged = [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "opfuse"]
    assert any(level == "INFO" and "kernel.gemm" in text for level, text in logged)
    assert any(level == "DEBUG" and "func.func" in text for level, text in logged)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes(torch, device, mode):
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    result = torch.compile(layer, backend="opfuse", mode=mode)(x.to(device), w.to(device))
    assert_same(result.cpu().numpy(), layer(x, w).numpy())


def test_an_op_that_opfuse_lacks_warns_or_under_strict_raises(torch):
    def model(x):
        return torch.linalg.matrix_exp(x + 1).relu()

    x = torch.randn(2, 2)
    with pytest.warns(UserWarning, match="matrix_exp"):
        assert_same(torch.compile(model, backend="opfuse")(x).numpy(), model(x).numpy())
    torch.compiler.reset()
    with pytest.raises(opfuse.OpfuseError, match="matrix_exp"):
        torch.compile(model, backend="opfuse", options={"strict": True})(x)


def test_from_torch(torch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 4)

        def forward(self, x, shift):
            return self.linear(x) + shift

    model, x, shift = Model(), torch.randn(2, 8), torch.randn(4)
    module, weights = opfuse.from_torch(model=model, example_args=[x], example_kwargs={"shift": shift})
    result = opfuse.compile(str(module), target="cpu")(x=x, shift=shift, **weights)
    assert isinstance(result, torch.Tensor)
    assert_same(result.numpy(), model(x, shift).numpy())


def test_from_jax():
    jax = pytest.importorskip("jax")
    (x, w, bias), expected = stored("residual")
    text = opfuse.from_jax(lambda x, w, bias: jax.nn.relu(x @ w + bias) + x, x, w, bias)
    assert "test_frontends.py" in text
    assert_same(opfuse.compile(text, target="cpu")(x, w, bias), expected)
