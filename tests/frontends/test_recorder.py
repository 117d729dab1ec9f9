"""A graph from `record` computes what the code does, though most of its calls were copied from earlier ones."""

import pytest

torch = pytest.importorskip("torch")
recorder = pytest.importorskip("opfuse.frontends.torch.recorder")

STEPS = {
    "an op that returns its operand": lambda x, y: x.masked_fill(y > 0, 1.0).to(x.dtype).contiguous() * 2,
    "one operand twice, and then two": lambda x, y: (x * x) * y,
    "equal numbers of other types": lambda x, y: (
        ((x > 0) + True) + ((y > 0) + 1) * 0.0 + 1 / ((x > 0) * -0.0).sign().exp()
    ),
    "a literal": lambda x, y: x * torch.tensor([1.0, 2.0, 3.0]) + y * torch.tensor(2.0) * torch.tensor(3.0).item(),
    "several results": lambda x, y: torch.cat(x.chunk(3, -1)[::-1], -1) + y.sort().values,
    "a write through a view": lambda x, y: (z := x + y, z[:, 1:].mul_(3), z[:, :1].add_(1))[0],
    "a change of shape": lambda x, y: (x + y).unsqueeze_(0).sum(0),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_repeated_steps(step):
    torch.manual_seed(0)
    x, weights = torch.randn(3, 3), [torch.randn(3, 3) for _ in range(3)]

    def function(x):
        return [x := step(x + weight, weight).float() for weight in weights]

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        graph = recorder.record(function, {"x": mode.from_tensor(x)})
    stored = [node.meta[recorder.STORED] for node in graph.find_nodes(op="placeholder")[1:]]
    results = torch.fx.Interpreter(torch.nn.Module(), graph=graph).run(x, *stored)
    torch.testing.assert_close(list(results), function(x))
