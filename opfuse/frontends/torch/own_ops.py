"""Translates `torch.ops.opfuse.*`, each to the `opf` op of its name."""

from typing import Any

from opfuse import torch_ops  # noqa: F401 (it defines the ops)
from opfuse.frontends.torch.table import Call, translates


@translates("opfuse.attention", "opfuse.varlen_attention", "opfuse.paged_attention", "opfuse.sample")
def _own_op(call: Call, *args: Any, **kwargs: Any) -> Any:
    parameters = call.node.target._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    operands = [given[each.name] for each in parameters if not each.kwarg_only and given.get(each.name) is not None]
    options: dict[str, Any] = {each.name: given.get(each.name) for each in parameters if each.kwarg_only}
    return call.ops(call.node.target._opname, *operands, sinks=given.get("sinks") is not None, **options)
