"""Makes Dynamo notice `weight.data = ...`, which `model.to` does. Before torch 2.13, it misses that by default.

It skips all the guards of a module whose dictionaries are unchanged. Turning that off makes each call of a whole model
walk every attribute, so a graph with many weights instead gets one more guard, which reads only their layouts.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from operator import call, is_, itemgetter
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.source import GlobalStateSource, NNModuleSource
from torch.fx import GraphModule

_IS_NEEDED = torch.__version__ < (2, 13)
_FEWEST_WEIGHTS = 64  # a smaller graph may be a layer's, and each call would check the weights of all the layers


def check_every_guard() -> None:
    """Turns the shortcut off for the process. The guards are built after the back end has returned."""
    if _IS_NEEDED:
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def guarding_weights(graph: GraphModule, examples: Sequence[Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `run`, which Dynamo will call only while the graph's weights keep their layouts."""
    if not _IS_NEEDED:
        return run
    inputs, context = graph.graph.find_nodes(op="placeholder"), torch._guards.TracingContext.try_get()
    positions = [number for number, node in enumerate(inputs) if _is_weight(node.meta)]
    are_plain = all(type(examples[number]) in (torch.Tensor, torch.nn.Parameter) for number in positions)
    if len(positions) < _FEWEST_WEIGHTS or not are_plain or context is None:
        check_every_guard()
        return run
    pick = itemgetter(*positions)
    guard = _Guard(list(map(_layout, pick(examples))))

    def add(builder: Any, source: Any) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(
            guard, ["the weights keep their layouts"], source.user_stack
        )

    def watched(*arguments: Any) -> Any:
        guard.watch(pick(arguments))
        return run(*arguments)

    context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(add))
    return watched


def _is_weight(meta: dict[str, Any]) -> bool:
    """Whether an input is a tensor that a module holds, of sizes that the graph is specialised to."""
    example, source = meta.get("example_value"), getattr(meta.get("grapharg"), "source", None)
    while source is not None and not isinstance(source, NNModuleSource):
        source = getattr(source, "base", None)
    if not isinstance(example, torch.Tensor) or source is None:
        return False
    return example.layout is torch.strided and all(type(each) is int for each in (*example.shape, *example.stride()))


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.shape, x.stride(), x.requires_grad


class _Guard:
    """Checks each living weight that the graph has run on. Dynamo has no shortcut for any other."""

    def __init__(self, layouts: list[tuple[Any, ...]]) -> None:
        self._layouts = layouts  # by position
        self._watched: dict[int, tuple[weakref.ref[torch.Tensor], tuple[Any, ...]]] = {}  # by id
        self._latest: list[Any] = []  # the references to the latest call's weights
        self._quick: tuple[list[Any], Any] | None = None  # the references, and torch's check of those tensors
        self._lock = threading.Lock()

    def watch(self, weights: Sequence[torch.Tensor]) -> None:
        if not ((latest := self._latest) and all(map(is_, weights, map(call, latest)))):
            with self._lock:
                for weight, layout in zip(weights, self._layouts, strict=True):
                    if (known := self._watched.get(id(weight))) is None or known[0]() is not weight:
                        self._watched[id(weight)], self._quick = (weakref.ref(weight), layout), None
                self._latest = list(map(weakref.ref, weights))

    def __call__(self, _: object) -> bool:
        if (quick := self._quick) is not None and quick[1].check(*map(call, quick[0])):
            return True
        with self._lock:  # a weight is new, dead or changed, or else the thread has other dispatch keys
            living = {key: x for key, (reference, _) in self._watched.items() if (x := reference()) is not None}
            self._watched, self._quick = {key: self._watched[key] for key in living}, None
            if any(_layout(x) != self._watched[key][1] for key, x in living.items()):
                return False
            check = TensorGuards(*living.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._quick = [reference for reference, _ in self._watched.values()], check
        return True
