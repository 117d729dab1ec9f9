"""Keeps the outcome of partitioning an ATen graph on disk, so that a second process translates nothing."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from opfuse.compiled import BUILD_ID
from opfuse.frontends.torch.attention_masks import recompute_masks
from opfuse.frontends.torch.convolutions import are_large_convolutions
from opfuse.frontends.torch.graph_data import NotPlain, from_plain, to_plain
from opfuse.frontends.torch.nodes import SIDE_EFFECT, example, is_supported_tensor, name_of, source_location
from opfuse.frontends.torch.partition import Partition
from opfuse.frontends.torch.translation import MAX_CONSTANT_ELEMENTS
from opfuse.reference.inputs import argument_names
from opfuse.runtime import cache
from opfuse.runtime.arrays import to_host
from opfuse.support.errors import Location
from opfuse.support.plugins import EXTENSIONS, TORCH_OPS
from opfuse.text import bytecode
from opfuse.text.module import Module, functions


class Part(NamedTuple):
    """One of a graph's programs, before it is compiled."""

    module: bytecode.Encoded
    names: Sequence[str]  # of its arguments
    device: torch.device
    is_convolution: bool  # whether its products stand for large convolutions, which have their own TF32 setting


def partition(
    graph: GraphModule,
    compile: Callable[[Part], Callable[..., Sequence[Any]]],
    report: Callable[[str, str, Location | None], None],
) -> GraphModule:
    """Returns what `Partition` does. `report` gets the name of each op that stays in torch, why, and its place."""
    key = _key(graph)
    if key is not None and (stored := cache.read(key)) is not None:
        first, *modules = stored.split(b"\n")
        nodes, facts, reports = json.loads(first)
        for what, reason, place in reports:
            report(what, reason, place and Location(*place))
        programs = (
            compile(Part(bytecode.Encoded(module), names, torch.device(device), is_convolution))
            for module, (names, device, is_convolution) in zip(modules, facts, strict=True)
        )
        return GraphModule(graph, from_plain(nodes, programs))

    recompute_masks(graph.graph)
    parts: list[Part] = []
    reports = []

    def compile_module(module: Module, device: torch.device, products: list[Node]) -> Callable[..., Sequence[Any]]:
        names = argument_names(functions(module)[0])
        parts.append(Part(bytecode.encode(module), names, device, are_large_convolutions(products)))
        return compile(parts[-1])

    def report_node(node: Node, reason: str) -> None:
        place = source_location(node)
        reports.append([name_of(node), reason, place and astuple(place)])
        report(name_of(node), reason, place)

    partitioned = Partition(graph, compile_module, report_node).run()
    if key is not None:
        facts = [[part.names, str(part.device), part.is_convolution] for part in parts]
        with suppress(NotPlain):
            first = json.dumps([to_plain(partitioned.graph), facts, reports]).encode()
            cache.write(key, b"\n".join([first, *(part.module for part in parts)]))
    return partitioned


def _key(graph: GraphModule) -> str | None:
    """Returns a digest of all that translators read, or None if they must run."""
    if EXTENSIONS or TORCH_OPS or os.environ.get("OPFUSE_DUMP_DIR"):
        return None
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    fills = is_deterministic and torch.utils.deterministic.fill_uninitialized_memory
    settings = is_deterministic, fills, torch.backends.cudnn.conv.fp32_precision, torch.get_default_dtype()
    try:
        digest = hashlib.sha256(ascii(_described(graph)).encode()).hexdigest()
    except NotPlain:
        return None
    return ascii(("partition", BUILD_ID, torch.__version__, settings, digest))


def _described(held: Any) -> Any:
    """Describes a graph with its examples, or one of its attributes."""
    if isinstance(held, torch.Tensor):
        is_read = is_supported_tensor(held) and held.numel() <= MAX_CONSTANT_ELEMENTS and not held.is_meta
        return _described_example(held), is_read and to_host(held).tobytes()
    if not isinstance(held, GraphModule):
        raise NotPlain(type(held).__name__)
    nodes = list(held.graph.nodes)
    ops = {node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)}
    return (
        to_plain(held.graph),
        sorted((str(op._schema), op in torch.fx.node._side_effectful_functions) for op in ops),
        [(_described_example(example(node)), source_location(node), SIDE_EFFECT in node.meta) for node in nodes],
        [_described(reduce(getattr, node.target.split("."), held)) for node in nodes if node.op == "get_attr"],
    )


def _described_example(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _printed(value.node.expr), value.node.hint
    if isinstance(value, list | tuple):
        return list(map(_described_example, value))
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, float | bool) else type(value).__name__
    if value.layout is not torch.strided or value.is_nested:
        raise NotPlain(str(value.layout))
    sizes = map(_described_example, (*value.shape, *value.stride(), value.storage_offset()))
    return value.dtype, value.device, value.is_neg(), value.is_conj(), *sizes


_printed = lru_cache(maxsize=1024)(str)  # sympy prints slowly
