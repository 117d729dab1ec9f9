"""Supports `torch.compile(...).aot_compile`, which pickles AOTAutograd's wrapper with the back end's `OutputCode`."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule

from opfuse.frontends.torch.graph_data import NotPlain, from_plain, to_plain
from opfuse.frontends.torch.program_calls import SavedCall
from opfuse.support.errors import OpfuseError

serializable = BundledAOTAutogradSerializableCallable


def missing_torchs_cache() -> AbstractContextManager[Any]:
    """aot_compile also looks in torch's cache, whose key names neither the back end nor its options."""
    context: AbstractContextManager[Any] = torch.compiler.config.patch(cache_key_tag=f"opfuse-{uuid.uuid4()}")
    return context


class SavedGraph(OutputCode):  # type: ignore[misc, unused-ignore]
    """A partitioned graph that can be pickled. Its programs are in the format of `Program.save`."""

    def __init__(self, module: GraphModule, calls: Sequence[SavedCall]) -> None:
        super().__init__()
        self._boxed_call = True  # it takes a list; torch copies this to its wrappers
        try:
            self._nodes, self._calls = to_plain(module.graph), calls
        except NotPlain as error:
            raise OpfuseError(f"opfuse cannot save a graph that holds a {error}") from None
        held = (node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
        self._attributes = {name: reduce(getattr, name.split("."), module) for name in held}
        self._forward: Callable[..., Any] | None = module.forward

    def __call__(self, inputs: list[Any]) -> Any:
        assert self._forward is not None
        return self._forward(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_forward": None}

    def post_compile(self, *_: Any) -> None:
        graph = from_plain(self._nodes, (call.load() for call in self._calls))
        self._forward = GraphModule(self._attributes, graph).forward

    def prepare_for_serialization(self) -> None:
        """`__getstate__` does that."""

    def set_triton_bundle(self, _: Any) -> None:
        """There are no Triton kernels."""
