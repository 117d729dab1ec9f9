"""A warm call reads a weight's layout only when it moves. That rests on Dynamo's guards, and must never show."""

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("fewest", [2, 64], ids=["our own guard", "all of Dynamo's"])
def test_a_model_may_be_moved_reloaded_and_resized(compiler, monkeypatch, fewest):
    monkeypatch.setattr("opfuse.frontends.torch.weight_guards._FEWEST_WEIGHTS", fewest)
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = True  # the default
    first, model = (
        torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False), torch.nn.PReLU()).to(compiler.device) for _ in range(2)
    )
    compiler(first, False, graph=True)(torch.randn(2, 16, device=compiler.device))  # so `model` reuses a graph
    compiled, weight = compiler(model, False, graph=True), model[0].weight
    changes = [
        lambda: None,
        lambda: model.load_state_dict({"0.weight": torch.randn(16, 16)}, strict=False),
        lambda: setattr(weight, "data", weight.data * 2),
        lambda: setattr(weight, "data", weight.data.t()),  # at the same address, as is the next
        lambda: setattr(weight, "data", weight.data[:8]),
        lambda: model.to("cpu").to(compiler.device),
        lambda: model.load_state_dict({"0.weight": torch.randn(8, 16, device=compiler.device)}, False, assign=True),
    ]
    results, expected = [], []
    for change in changes:
        change()
        for x in torch.randn(3, 2, 16, device=compiler.device):
            results.append(compiled(x))
            expected.append(model(x))
    torch.testing.assert_close(results, expected)
    assert len(compiler.programs) >= 3  # each new layout failed a guard
