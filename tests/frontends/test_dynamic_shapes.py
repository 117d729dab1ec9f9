"""`from_torch(dynamic_shapes=)`."""

import pytest

import opfuse

torch = pytest.importorskip("torch")
Dim = torch.export.Dim


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 4)

    def forward(self, x, parts, scale=None):
        return (self.linear(x) + parts[0]).flatten() * x.shape[0] * scale + parts[1].sum()


def inputs(rows):
    return torch.randn(rows, 8), [torch.randn(rows, 4), torch.randn(3)]


@pytest.mark.parametrize("by_name", [True, False])
def test_one_module_takes_every_size_in_the_range(by_name):
    model, scale, rows = Model(), torch.tensor(0.5), {0: Dim("rows", max=64)}
    shapes = {"x": rows, "parts": [rows, None]} if by_name else (rows, [rows, None], None)
    module, weights = opfuse.from_torch(model, inputs(5), {"scale": scale}, dynamic_shapes=shapes)
    program = opfuse.compile(str(module), target="cpu")
    for x, parts in map(inputs, (1, 5, 64)):
        torch.testing.assert_close(program(x, *parts, scale, **weights), model(x, parts, scale))
    x, parts = inputs(65)
    with pytest.raises(opfuse.OpfuseError, match="dimension 0 of %x to be at most 64, got 65"):
        program(x, *parts, scale, **weights)


def test_a_branch_on_a_size_is_checked():
    shapes = [{0: Dim.AUTO}]
    module, _ = opfuse.from_torch(lambda x: x + 1 if x.shape[0] > 4 else -x, [torch.ones(9)], None, shapes)
    with pytest.raises(opfuse.OpfuseError, match="at least 5, got 4"):
        opfuse.compile(module, target="cpu")(torch.ones(4))


def test_a_dynamic_int_is_an_index():
    module, _ = opfuse.from_torch(lambda x, n: x * n, [torch.ones(2), 3], dynamic_shapes={"n": Dim.DYNAMIC})
    assert opfuse.compile(module, target="cpu")(torch.ones(2), n=7).tolist() == [7, 7]


@pytest.mark.parametrize("shapes, message", [({"y": None}, "names 'y', which is no input"), ([], "to list 1 input")])
def test_bad_shapes(shapes, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.from_torch(lambda x: -x, [torch.ones(2)], dynamic_shapes=shapes)
