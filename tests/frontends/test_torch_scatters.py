"""Scatters that combine their updates, and histograms. test_opinfo.py has their corner cases."""

import pytest

torch = pytest.importorskip("torch")


def test_an_update_of_an_input_is_one_kernel_for_any_sizes(compiler):
    def add_rows(x, index, rows):
        x.index_add_(0, index, rows)

    compiled = compiler(add_rows, dynamic=True)
    for count in (9, 40):
        x, rows = (torch.randn(size, 6, device=compiler.device) for size in (5, count))
        index = torch.randint(5, (count,), device=compiler.device)
        expected = x.index_add(0, index, rows)
        compiled(x, index, rows)
        torch.testing.assert_close(x, expected)
    assert len(compiler.programs) == 1 and compiler.kernels() == {"scatter_reduce": 1}


def test_histograms(compiler):
    def function(x, weights):
        return x.bincount(minlength=3), x.bincount(weights, 20), x.float().histc(4, 1, 7), weights.histc(5)

    x, weights = torch.randint(9, (50,), device=compiler.device), torch.randn(50, device=compiler.device)
    compiled = torch.compile(function, backend="opfuse", fullgraph=True, options={"strict": True})
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(x, weights), function(x, weights))
