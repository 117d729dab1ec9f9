"""torch's aot_compile, and the cache of partitioned graphs."""

from unittest.mock import Mock

import pytest

import opfuse

torch = pytest.importorskip("torch")


def step(x, w, state):
    """It updates an input, returns a view of one, holds a constant, and has an op that stays in torch."""
    state.add_(1)
    y = (x @ w).relu() * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return torch.lgamma(y + 1)[:, ::2] + state, x[1:]


def arguments(compiler, rows=3):
    return [torch.rand(*shape, device=compiler.device) for shape in [(rows, 5), (5, 4), (2,)]]


def assert_steps(function, x, w, state):
    expected = step(x, w, expected_state := state.clone())
    results = function(x, w, state)
    torch.testing.assert_close((results, state), (expected, expected_state))
    assert results[1].data_ptr() == x[1].data_ptr()


@pytest.fixture
def translations(monkeypatch, tmp_path):
    from opfuse.frontends.torch import partition_cache

    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    monkeypatch.setattr(partition_cache, "EXTENSIONS", [])
    monkeypatch.setattr(partition_cache, "Partition", spy := Mock(wraps=partition_cache.Partition))
    with torch._dynamo.config.patch(enable_aot_compile=True):  # torch 2.11 needs it
        yield spy


@pytest.mark.filterwarnings("ignore:opfuse leaves")
@pytest.mark.parametrize("dynamic", [False, True])
def test_aot_compile_saves_and_loads(compiler, translations, tmp_path, dynamic):
    examples = arguments(compiler)
    if dynamic:
        torch._dynamo.mark_dynamic(examples[0], 0)
    compiled = torch.compile(step, backend="opfuse", fullgraph=True).aot_compile((tuple(examples), {}))
    assert_steps(compiled, *examples)
    compiled.save_compiled_function(str(path := tmp_path / "step.pt"))
    torch.compiler.reset()
    compiler.calls.clear()
    with path.open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    assert_steps(loaded, *arguments(compiler, 7 if dynamic else 3))
    assert translations.call_count == 1 and len(compiler.calls) == 2


def test_aot_compile_heeds_the_options_of_each_call(compiler, translations):
    def ahead(strict):
        compiled = torch.compile(step, backend="opfuse", fullgraph=True, options={"strict": strict})
        compiled.aot_compile((tuple(arguments(compiler)), {}))

    with pytest.warns(UserWarning, match="leaves aten.lgamma"):
        ahead(False)
    with pytest.raises(opfuse.OpfuseError, match=r"cannot compile aten\.lgamma"):
        ahead(True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_is_translated_once_and_warns_each_time(compiler, translations, dynamic):
    for _ in range(2):
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="leaves aten.lgamma") as caught:
            assert_steps(compiler(step, dynamic, strict=False), *arguments(compiler))
        assert any(each.filename == __file__ for each in caught)
    assert translations.call_count == 1


def test_a_graph_that_differs_in_a_constant_or_a_layout_is_translated_again(compiler, translations):
    x = torch.rand(2, 2, device=compiler.device)
    for given, number, scale in [(x, 1.0, 0.0), (x, 2.0, 0.0), (x, 2.0, -0.0), (x.t(), 2.0, -0.0)]:

        def function(x, number=number, scale=scale):
            return (x + torch.tensor([number, 5.0], device=x.device)), 1 / (x * scale)

        torch.compiler.reset()
        torch.testing.assert_close(compiler(function, False)(given), function(given), check_stride=True)
    assert translations.call_count == 4
