"""The functions through which a partitioned graph calls its programs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from io import BytesIO
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule

from opfuse.frontends.torch.graph_data import PROGRAM
from opfuse.frontends.torch.nodes import is_getitem
from opfuse.frontends.torch.weight_guards import check_every_guard
from opfuse.program import Program, from_bytes

_WRAPPERS_WORK = (
    *("num_mutated_inp_runtime_indices", "num_outputs_aliased", "num_intermediate_bases", "dynamic_outputs"),
    *("tokens", "is_rng_op_functionalized"),
)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    return context


def calling(program: Callable[..., Any], device: torch.device, guarded: Sequence[int]) -> Callable[..., Sequence[Any]]:
    """Returns a function that runs the program and returns a tuple. Dynamo guards the layouts at those positions."""
    device_argument = torch.empty(0, dtype=torch.int8, device=device)
    if isinstance(program, Program):
        program._executable.assume_guarded(guarded)

    def opfuse_program(*arguments: Any) -> Sequence[Any]:
        results = program(device_argument, *arguments)
        return results if isinstance(results, tuple) else (results,)

    return opfuse_program


def needs_no_wrapper(inner: GraphModule, examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd's runtime wrapper would only pass the arguments on to this graph, which it has just made.

    With hundreds of arguments, that takes 50 microseconds. A graph's writes count in its inputs' versions without it.
    The caller must have gradients and autocast off, since the wrapper also does that.
    """
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if facts is None or facts.grad_enabled_mutation is not None or any(getattr(facts, x, True) for x in _WRAPPERS_WORK):
        return False
    inputs, outputs = inner.graph.find_nodes(op="placeholder"), inner.graph.output_node().args[0]
    if (len(inputs), len(outputs)) != (len(examples), facts.num_outputs):  # it merges inputs that alias, for one
        return False
    are_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in examples)
    return are_plain and all(each.raw_type in (FunctionalTensor, FakeTensor) for each in facts.output_info)


def forward_of(module: GraphModule) -> Callable[..., Any]:
    """Returns a function that runs a partitioned graph.

    FX would name and then free each input. If they all go to one program, as a whole model's do, they go in bulk.
    """
    inputs = {node: number for number, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    call = next(node for node in module.graph.nodes if node not in inputs)
    is_program = (
        getattr(call.target, "__name__", "") == PROGRAM and len(call.args) > 1 and set(call.args) <= inputs.keys()
    )
    if not is_program or any(user is not call for node in inputs for user in node.users):
        return module.forward  # type: ignore[no-any-return]
    rest = Graph()
    copies = {call: rest.placeholder("results")}
    for node in module.graph.nodes:
        if node not in inputs and node is not call and (node.users or not is_getitem(node)):
            copies[node] = rest.node_copy(node, copies.__getitem__)
    pick, program, finish = itemgetter(*map(inputs.get, call.args)), call.target, GraphModule(module, rest).forward
    return lambda *arguments: finish(program(*pick(arguments)))


class SavedCall(NamedTuple):
    """The arguments of `calling`, in a form that can be pickled."""

    program: bytes
    device: torch.device
    guarded: Sequence[int]

    @staticmethod
    def of(program: Program, device: torch.device, guarded: Sequence[int]) -> "SavedCall":
        with on_device(device):
            program._write(file := BytesIO(), with_binaries=True)
        return SavedCall(file.getvalue(), device, guarded)

    def load(self) -> Callable[..., Sequence[Any]]:
        check_every_guard()
        with on_device(self.device):
            return calling(from_bytes(self.program), self.device, self.guarded)
