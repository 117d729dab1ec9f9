"""The survey in benchmarks/ draws every op that the front end translates."""

import pytest

torch = pytest.importorskip("torch")

# Only AOTAutograd's tracing gives these: the forms of attention, of batch norm, and of an update in place.
OTHER_FORMS = ("scaled_dot_product", "_varlen_attn", "_safe_softmax", "_native_batch_norm_legit", "copy")
NOT_IN_ATEN = ("out_dtype", "ao.", "mslk.", "opfuse.")  # torchao calls the first three


def test_the_survey_draws_every_translated_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    from benchmarks.survey.draws import draw_cases
    from benchmarks.survey.operations import OPERATIONS
    from opfuse.frontends.torch.decompositions import decompositions
    from opfuse.frontends.torch.table import TRANSLATORS, translator_for

    drawn = set()
    for case in draw_cases(0, len(OPERATIONS), most=2**14):
        graph = make_fx(case.function(), decompositions(), tracing_mode="fake")(*case.inputs("cpu")).graph
        drawn |= {translator_for(node.target) for node in graph.nodes}
    missing = [name for name, translator in TRANSLATORS.items() if translator not in drawn]
    assert not [name for name in missing if not any(form in name for form in OTHER_FORMS + NOT_IN_ATEN)]
