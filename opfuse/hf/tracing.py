"""Traces a decoder once into an `opf` function over any number of packed rows, which serves prefill and decode.

    @main(tokens [N], positions [N], slots [N], q_starts [B + 1], page_table [B, W], kv_lens [B], last_rows [B],
          pools..., weights...) -> (pools..., logits [B, V])

The rows go through the model as one batch entry of N tokens. Each attention puts its keys and values at `slots` of its
two pools, which are donated, and reads the pools through the page table. The logits are those of `last_rows`.
A row that is past the last sequence has the slot -1, and changes nothing.
"""

import inspect
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from xdsl.ir import SSAValue

from opfuse.frontends.torch.export import unique_name
from opfuse.frontends.torch.nodes import example, name_of, size_expression, source_location, tensors_of
from opfuse.frontends.torch.recorder import STORED, record
from opfuse.frontends.torch.table import Call, translates
from opfuse.frontends.torch.translation import Translation, is_rematerialized
from opfuse.hf.assumptions import expect_independent_rows, expect_plain_loop
from opfuse.hf.limits import Limits, fix_ropes
from opfuse.hf.pages import PAGE_SIZE, BasePagedCache, Pages
from opfuse.passes.importing.builder import Unsupported
from opfuse.support.errors import Location, OpfuseError
from opfuse.text.module import Module

INPUTS = ("tokens", "positions", "slots", "q_starts", "page_table", "kv_lens", "last_rows")
_SAMPLE_SIZES = (2, 3, 16, 1001, 1 << 20)  # at which whatever the trace assumed must hold
_tracing = threading.Lock()  # a trace changes some of torch's global flags


@dataclass
class Traced:
    module: Module
    pools: dict[str, tuple[tuple[int, ...], torch.dtype]]  # each one's shape after its number of pages
    weights: dict[str, Tensor]
    embeddings: int  # the number of tokens that it takes
    vocabulary: int  # the number of logits, and their element type
    dtype: torch.dtype
    limits: Limits


class _Sizes(ShapeEnv):  # type: ignore[misc, unused-ignore]
    def _get_user_frame(self) -> FrameType | None:
        """Returns a frame for torch's logs. Its own search imports Inductor and torch.export, which takes seconds."""
        return inspect.currentframe()


def _only_traced(*_: Any) -> Tensor:
    raise NotImplementedError


_append = torch.library.custom_op(
    "opfuse::_append", _only_traced, mutates_args=(), schema="(Tensor pool, Tensor slots, Tensor rows) -> Tensor"
)
_append.register_fake(lambda pool, slots, rows: torch.empty_like(pool))


@translates("opfuse._append")
def _translate_append(call: Call, pool: SSAValue, slots: SSAValue, rows: SSAValue) -> SSAValue:
    pages, page_size, *row = call.shape
    flat = call.ops.reshape(pool, (pages * page_size, *row))
    return call.ops.reshape(call.ops("put", flat, slots, rows, axis=0), call.shape)


class _TracedCache(BasePagedCache):
    """Makes two empty pools for each attention, which become arguments."""

    holds_padding = False

    def __init__(self, config: PreTrainedConfig, inputs: dict[str, Tensor], page_count: int, limits: Limits) -> None:
        super().__init__(config, PAGE_SIZE)
        self._inputs, self._page_count, self._limits = inputs, page_count, limits
        self._is_waiting = False  # for the attention that follows an update
        self._windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
        self._window: int | None = None  # the keys that transformers' cache would keep for that attention
        self.pools: list[Tensor] = []

    def _rows(self) -> Tensor:
        return torch.arange(self._inputs["tokens"].shape[0], dtype=torch.int32, device=self._inputs["tokens"].device)

    def begin(self, batch: int, count: int, device: torch.device) -> Pages:
        _, positions, slots, starts, table, lengths, _ = self._inputs.values()
        sequences = (self._rows()[:, None] >= starts).sum(1) - 1
        return Pages(self, starts, table, lengths, sequences, positions, slots)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.check()
        self._is_waiting, self._window = True, self._windows[layer_idx] if layer_idx < len(self._windows) else None
        return keys, values

    def check(self) -> None:
        if self._is_waiting:
            raise OpfuseError("it caches something that does not go to transformers' AttentionInterface")

    def append(self, pages: Pages, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_waiting and self._window and not (pages.window and pages.window <= self._window):
            self._limits.add(
                self._window, "transformers' cache drops keys from there on, and the model's mask does not"
            )
        self._is_waiting = False
        for rows in (keys, values):
            self.pools.append(_append(rows.new_empty(self._page_count, PAGE_SIZE, *rows.shape[1:]), pages.slots, rows))
        return self.pools[-2], self.pools[-1]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Returns an offset for each row, so that a model which adds it to an `arange` gets the positions."""
        return self._inputs["cached"] - self._rows()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._inputs["page_table"].shape[1] * PAGE_SIZE, 0


@contextmanager
def _reported(model: PreTrainedModel) -> Iterator[None]:
    """Turns any failure into an error that names the model, at the model's innermost line."""
    try:
        yield
    except Exception as error:  # tracing runs the user's code, which may raise anything
        ours = re.compile(r"[/\\](torch|opfuse)[/\\](?!.*site-packages)")
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not ours.search(each.filename)]
        place = Location(frames[-1].filename, frames[-1].lineno or 0, 1) if frames[1:] else None
        if isinstance(error, OpfuseError):
            reason, place = error.message, error.location or place
        else:
            reason = f"tracing it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise OpfuseError(f"opfuse.hf.generate cannot run {type(model).__name__}: {reason}", place) from error


def _graph_of(model: PreTrainedModel, limits: Limits) -> Graph:
    """Returns a functional ATen graph from INPUTS to the new pools and the logits."""
    parameters, sizes = inspect.signature(model.forward).parameters, _Sizes()

    def size(name: str, hint: int) -> Any:
        symbol = sizes.create_symbol(hint, source := ConstantSource(name), DimDynamic.DYNAMIC)
        return sizes.create_symintnode(symbol, hint=hint, source=source)

    rows, batch, page_count = size("rows", 13), size("batch", 3), size("pages", 17)
    shapes = [(rows,), (rows,), (rows,), (size("starts", 4),), (batch, size("width", 5)), (batch,), (batch,)]

    def step(last_rows: Tensor, attention_mask: Tensor, **inputs: Tensor) -> list[Tensor]:
        cache = _TracedCache(model.config, inputs, page_count, limits)
        given = {"cache" if "cache" in parameters else "past_key_values": cache, "use_cache": True}
        if "position_ids" in parameters:
            given["position_ids"] = inputs["positions"][None]
        if "attention_mask" in parameters:  # or some models make one, with the cache's length as its size
            given["attention_mask"] = attention_mask[None]

        def keep_last_rows(_: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
            return (arguments[0].index_select(-2, last_rows),)

        with model.get_output_embeddings().register_forward_pre_hook(keep_last_rows):
            logits = model(input_ids=inputs["tokens"][None], **given, return_dict=True).logits
        cache.check()
        if not cache.pools:
            raise OpfuseError("it has no attention that goes through transformers' AttentionInterface")
        if size_expression(logits.shape[1]) != size_expression(batch):
            raise OpfuseError("its logits do not come from calling get_output_embeddings()")
        return [*cache.pools, logits.squeeze(0)]

    with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True) as mode:
        mode.cache_enabled = False  # `record` has its own
        examples = [torch.empty(shape, dtype=torch.int32, device=model.device) for shape in (*shapes, rows, rows)]
        graph = record(step, dict(zip((*INPUTS, "attention_mask", "cached"), examples, strict=True)))
    graph.eliminate_dead_code()
    *given, mask, cached = graph.find_nodes(op="placeholder")[: len(examples)]
    limits.counts_padding = bool(cached.replace_all_uses_with(given[INPUTS.index("positions")]))
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        if size_expression(example(node.args[0]).shape[-1]) == 1:  # rope's angles: a map can fuse with its neighbours
            node.target = torch.ops.aten.mul.Tensor
    for user in mask.users:
        raise OpfuseError("it reads its attention_mask itself", source_location(user))
    for guard in sizes.guards:
        if not all(guard.expr.subs(dict.fromkeys(guard.expr.free_symbols, each)) for each in _SAMPLE_SIZES):
            raise OpfuseError(f"it does different things for different numbers of tokens: it tests {guard.expr}")
    expect_independent_rows(graph, size_expression(rows))
    return graph


def _translated(graph: Graph, model: PreTrainedModel) -> tuple[Module, dict[Node, str], dict[str, Tensor]]:
    """Returns the graph as a module, the names of its pools, and its weights."""
    *updated, logits = graph.output_node().args[0]
    inputs = dict(zip(graph.find_nodes(op="placeholder"), INPUTS, strict=False))
    pools = {node.args[0]: f"{('keys', 'values')[number % 2]}.{number // 2}" for number, node in enumerate(updated)}
    known = {id(tensor): name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
    weights, names = {}, inputs | pools
    for node in graph.find_nodes(op="placeholder"):
        if STORED in node.meta and node.users:
            name = known.get(id(node.meta[STORED]), node.name)
            names[node] = unique_name(name, [*names.values()])
            weights[names[node]] = node.meta[STORED]
    translation, node = Translation(), logits
    try:
        for node in names:
            translation.argument(node)
        for node in graph.nodes:
            if node.op == "call_function" and node not in pools and not is_rematerialized(node) and tensors_of(node):
                translation.add(node)
        results = [translation.value(logits)]
    except Unsupported as error:
        what, reason = name_of(node) or names.get(node), str(error) and f": {error}"
        raise OpfuseError(f"opfuse cannot compile {what}{reason}", source_location(node)) from None
    module, _ = translation.finish(results, dict(zip(pools, updated, strict=True)), names)
    return module, pools, weights


def trace(model: PreTrainedModel) -> Traced:
    """Traces the model, whatever its `attn_implementation`, and leaves it as it was."""
    with _tracing, _reported(model), ExitStack() as stack, torch.no_grad():
        if len(devices := {str(each.device) for each in model.parameters()}) > 1:
            raise OpfuseError(f"its weights are on several devices: {', '.join(sorted(devices))}")
        if not model._can_set_attn_implementation():
            raise OpfuseError("its attention does not go through transformers' AttentionInterface")
        configs = {id(each.config): each.config for each in model.modules() if isinstance(each, PreTrainedModel)}
        for config in configs.values():
            stack.enter_context(patch.dict(vars(config), _attn_implementation_internal="opfuse"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch.object(torch.compiler, "_is_compiling_flag", True))  # as torch.export does
        limits = fix_ropes(model, stack)
        graph = _graph_of(model, limits)
        expect_plain_loop(model)
        module, pools, weights = _translated(graph, model)
    shapes = {name: (tuple(map(int, example(node).shape[1:])), example(node).dtype) for node, name in pools.items()}
    logits, embeddings = example(graph.output_node().args[0][-1]), model.get_input_embeddings().weight.shape[0]
    limits.add_tables(graph, graph.find_nodes(op="placeholder")[INPUTS.index("positions")])
    return Traced(module, shapes, weights, embeddings, int(logits.shape[1]), logits.dtype, limits)
