"""opfuse for Hugging Face's transformers. Importing this registers `attn_implementation="opfuse"`.

docs/transformers.md describes it.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from opfuse.hf.attention import attend
from opfuse.hf.cache import PagedCache
from opfuse.hf.generation import generate
from opfuse.hf.masks import describe_mask
from opfuse.hf.reuse import release

__all__ = ["PagedCache", "generate", "release"]

AttentionInterface.register("opfuse", attend)
AttentionMaskInterface.register("opfuse", describe_mask)
