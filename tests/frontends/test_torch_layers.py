"""Identical modules go through AOTAutograd once, and the program is the one that tracing them all would give."""

import copy
from collections import Counter
from contextlib import nullcontext

import pytest

torch = pytest.importorskip("torch")

DEPTH, WIDTH = 4, 8


class Layer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm, self.linear = kind, torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.register_buffer("cache", torch.zeros(6, WIDTH))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x, shared):
        y = self.linear(self.norm(x)).tanh() * shared
        self.cache.index_copy_(0, torch.arange(2, device=x.device) + self.length, y)
        self.length.add_(2)
        out = x + (y @ self.cache.t()).softmax(-1) @ self.cache
        if self.kind == "updates its input":
            x.mul_(0.5)
        if self.kind == "holds a constant":
            out = out * torch.tensor([2.0] * WIDTH, device=x.device)
        others = {"returns two views of one tensor": out[:1], "returns a view of its state": self.cache[:1]}
        return out, others.get(self.kind, y[:1] + 1)


class Stack(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers = kind, torch.nn.ModuleList(Layer(kind) for _ in range(DEPTH))

    def forward(self, x):
        shared, x, seen = x.cos(), x + 1, []
        with torch.autocast(x.device.type, torch.bfloat16) if "autocast" in self.kind else nullcontext():
            for layer in self.layers:
                seen.append(x)
                x, other = layer(x, shared)
                other.add_(1)
                seen.append(other * 2)
        return x, *seen


@pytest.fixture
def inlined(monkeypatch):
    """The number of opaque ops in each graph that had any."""
    from opfuse.frontends.torch import repeated_modules

    counts, inline = [], repeated_modules._inlined

    def counting(module):
        counts.append(sum(node.target is repeated_modules._LAYER for node in module.graph.nodes))
        return inline(module)

    monkeypatch.setattr(repeated_modules, "_inlined", counting)
    return counts


def assert_as_eager(compiler, kind, tolerance=1e-4):
    model, x = Stack(kind).to(compiler.device), torch.rand(2, WIDTH, device=compiler.device)
    eager, compiled = copy.deepcopy(model), compiler(model, False)
    for _ in range(2):
        results = [(each(x), dict(owner.named_buffers())) for each, owner in [(compiled, model), (eager, eager)]]
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_a_layer_may_update_its_input(compiler, inlined):
    assert_as_eager(compiler, "updates its input")
    assert inlined == [DEPTH]


@pytest.mark.parametrize(
    "kind", ["returns two views of one tensor", "returns a view of its state", "holds a constant", "is under autocast"]
)
def test_a_layer_that_an_opaque_op_cannot_stand_for_is_traced_in_place(compiler, inlined, kind):
    assert_as_eager(compiler, kind, 0.1 if "autocast" in kind else 1e-4)
    assert not inlined


def test_other_strides_than_dynamos_send_the_whole_graph_through(compiler, inlined, monkeypatch):
    from opfuse.frontends.torch import repeated_modules

    lowered = repeated_modules._lowered

    def with_other_strides(*given):
        first = (layer := lowered(*given)).graph.find_nodes(op="placeholder")[0]
        first.meta["val"] = first.meta["val"].t()
        return layer

    monkeypatch.setattr(repeated_modules, "_lowered", with_other_strides)
    assert_as_eager(compiler, "is plain")
    assert not inlined


def test_the_program_is_the_same_either_way(compiler, inlined, monkeypatch):
    from opfuse.frontends.torch import repeated_modules

    outcomes = []
    for fewest in (DEPTH, 1000):
        monkeypatch.setattr(repeated_modules, "_FEWEST_CALLS", fewest)
        torch.compiler.reset()
        assert_as_eager(compiler, "is plain")
        outcomes.append(
            (Counter(op.name for op in compiler.calls[-1].module.walk()), len(compiler.calls[-1]._donations))
        )
    assert inlined == [DEPTH] and outcomes[0] == outcomes[1]
