"""Each attention of a Hugging Face architecture is one kernel, with no [S, T] tensor, and gives eager's result.

A sample runs by default. OPFUSE_ARCHITECTURES=all runs the table of docs/frontends.md, and a list of names any others.
"""

import os
from collections import Counter

import pytest

from opfuse.dialects import kernel
from opfuse.dialects.values import static_shape

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.frontends.architectures import DECODER_TOKENS, TOKENS, inputs_for, tiny_model  # noqa: E402

ARCHITECTURES = """
    llama mistral qwen2 qwen3 qwen3_moe mixtral gemma gemma2 gemma3_text phi phi3 olmo2 cohere2 granite starcoder2
    deepseek_v3 gpt_oss gpt2 gpt_neo gpt_neox gptj codegen gpt_bigcode opt xglm bloom mpt falcon
    bert roberta distilbert albert electra modernbert mpnet deberta-v2 roformer esm xlnet
    t5 mt5 bart pegasus m2m_100
    vit deit dinov2 beit swin swinv2 clip_vision_model siglip_vision_model
    whisper wav2vec2 hubert wavlm wav2vec2-conformer audio-spectrogram-transformer
""".split()  # noqa: SIM905
SAMPLE = [("bloom", "eager"), ("gpt_oss", "eager"), ("mpnet", "eager"), ("modernbert", "sdpa")]

# These hold a bias with an element for each query and key: as a stored index, or as a product with positions.
STORES_A_BIAS = ("beit", "swin", "swinv2", "xlnet", "wav2vec2-conformer")


def cases():
    asked = os.environ.get("OPFUSE_ARCHITECTURES")
    names = ARCHITECTURES if asked == "all" else (asked or "").replace(",", " ").split()
    return [(name, attention) for name in names for attention in ("eager", "sdpa")] or SAMPLE


@pytest.mark.filterwarnings("ignore:opfuse leaves")  # such as convolutions
@pytest.mark.parametrize("name, attention", cases())
def test_each_attention_is_one_kernel(compiler, name, attention):
    try:
        model = tiny_model(name, attention).to(compiler.device)
    except ValueError as error:
        if attention == "sdpa" and "does not support" in str(error):
            pytest.skip("transformers has no sdpa for it")
        raise
    inputs, remarks = inputs_for(model), []
    with torch.backends.cudnn.flags(allow_tf32=False):
        result = compiler(model, strict=False, remarks=remarks.append)(**inputs)[0]
        torch.testing.assert_close(result, model(**inputs)[0], atol=2e-4, rtol=2e-4)

    kernels = [op for program in compiler.calls for op in program.module.walk() if isinstance(op, kernel.KernelOp)]
    assert [remark for remark in remarks if "was not fused with the softmax" in remark] == []
    attentions = 6 if model.config.is_encoder_decoder else 3 if name == "siglip_vision_model" else 2  # it pools by one
    assert Counter(op.name for op in kernels)["kernel.attention"] == attentions
    shapes = (static_shape(result) for op in kernels for result in op.results)
    squares = [shape for shape in shapes if sum(size in (TOKENS, DECODER_TOKENS) for size in shape) > 1]
    copies_its_index = name == "mpnet" and compiler.device != "cpu"  # it computes its buckets on the host
    assert name in STORES_A_BIAS or copies_its_index or squares == []
