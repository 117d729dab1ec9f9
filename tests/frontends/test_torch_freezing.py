"""The option `freeze`: work on a model's weights alone runs once, and without it a changed weight shows."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(torch.randn(8, 16)), torch.nn.Parameter(torch.randn(8, 1))
        self.register_buffer("variance", torch.rand(8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x @ (self.weight * (1 + self.gain)).T * self.variance.rsqrt() + self.calls


def check(compiled, model, x):
    result = compiled(x)
    model.calls -= 1
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)


def test_weights_are_prepared_once_for_each_model(compiler):
    x, models = torch.randn(3, 16, device=compiler.device), [Scaled().to(compiler.device) for _ in range(2)]
    compiled = [compiler(model, freeze=True) for model in models]
    for number in (0, 1, 0, 1):
        check(compiled[number], models[number], x)
    assert len(set(compiler.calls[-3:])) >= 2 and compiler.calls[-1] is compiler.calls[-3]
    assert "weight" not in str(compiler.calls[-1].module) and "rsqrt" not in str(compiler.calls[-1].module)

    program = weakref.ref(compiler.calls[-1])
    del models, compiled, compiler.calls[:]
    gc.collect()
    assert program() is None


def test_a_moved_or_reloaded_weight_and_a_changed_buffer_show(compiler):
    x, model = torch.randn(3, 16, device=compiler.device), Scaled().to(compiler.device)
    check(compiled := compiler(model, freeze=True), model, x)
    model.gain.data = torch.randn_like(model.gain)
    check(compiled, model, x)
    model.load_state_dict({"weight": torch.randn(8, 16)}, strict=False)
    check(compiled, model, x)
    assert "weight" not in str(compiler.calls[-1].module)
    for _ in range(2):
        model.variance += 1
        check(compiled, model, x)
    assert compiler.calls[-1] is compiler.calls[-2]


def test_without_the_promise_a_changed_weight_shows(compiler):
    x, model = torch.randn(3, 16, device=compiler.device), Scaled().to(compiler.device)
    check(compiled := compiler(model), model, x)
    model.gain.data.mul_(2)
    check(compiled, model, x)
