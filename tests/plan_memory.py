"""Plays a call's plan in host memory, to find faults in views, donation and scratch with no GPU.

No kernel runs: each must find its operands' values where the plan points it, and the interpreter's results are then
stored where it would write. Its threads run in any order, so it must not write what another of them reads.
"""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.plan_cache import KernelPlanner
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.scratch import lay_out_scratch
from opfuse.backends.base.views import ALIGNMENT, Layout, View
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.dialects import kernel
from opfuse.dialects.values import is_tensor
from opfuse.passes.attention.mask_operand import to_regions
from opfuse.program import entry_function
from opfuse.reference.interpreter import interpret
from opfuse.text.module import copy_of


def _values_of(module, arguments):
    function, clone = entry_function(module), entry_function(copy_of(module))
    made, copies = ([result for op in each.body.block.ops for result in op.results] for each in (function, clone))
    clone.get_return_op().operands = [*clone.args, *copies]
    return dict(zip([*function.args, *made], interpret(clone, arguments), strict=True))


def _plan_of(program, arguments):
    """The plan, and the views of each kernel op and each copy, in order."""
    events, add_to, copy = [], KernelPlanner.add_to, Plan.copy
    ops = (op for op in entry_function(program.module).body.block.ops if isinstance(op, kernel.KernelOp))

    def note_kernel(self, plan, operands, _producer):  # each kernel is played alone
        with patch.object(Plan, "copy", copy):  # a kernel's own copies are part of it
            add_to(self, plan, operands, None)
        events.append((next(ops), operands, {each for launch in plan.steps[-1].launches for each in launch.buffers}))

    def note_copy(plan, source, target):
        events.append((None, [source, target], ()))
        return copy(plan, source, target)

    opfuse.Pipeline("lower-to-cuda").run(lowered := copy_of(program.module))
    layouts = [
        x
        if isinstance(x, int)
        else Layout(x.shape, tuple(each // x.itemsize for each in x.strides), x.ctypes.data % ALIGNMENT)
        for x in arguments
    ]
    with patch.object(KernelPlanner, "add_to", note_kernel), patch.object(Plan, "copy", note_copy):
        return Planner(entry_function(lowered), CUDA_KERNELS, program._donations).plan(layouts, DeviceInfo()), events


class _Memory:
    def __init__(self, plan, arguments):
        offsets, size = lay_out_scratch(plan)
        scratch = np.full(size, 0x55, np.uint8)
        self._buffers = dict(enumerate(arguments)) | {number: scratch[offset:] for number, offset in offsets.items()}
        for number, buffer in enumerate(plan.buffers):
            if buffer is not None and number not in offsets:
                dtype = buffer.element.dtype
                contents = np.full(buffer.count, 85) if buffer.contents is None else buffer.contents.view(dtype)
                self._buffers[number] = np.array(contents, dtype, order="C")

    def __getitem__(self, view):
        size = view.element.size
        address = self._buffers[view.buffer].ctypes.data + view.offset * size
        described = {
            "shape": view.shape,
            "strides": tuple(each * size for each in view.strides),
            "typestr": f"|V{size}",
        }
        interface = {**described, "data": (address, False), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(view.element.dtype)

    def holds(self, view, expected):
        return np.array_equal(self[view].astype(expected.dtype), expected, equal_nan=True)


def _may_alias(op, operand, result, is_same_view):
    """A thread may overwrite the very element that it read, and may scatter into what none reads."""
    if not isinstance(op, kernel.RegionKernel) or operand not in op.body.positions or not is_same_view:
        return False
    held = op.body.arguments[op.body.positions.index(operand)]
    if op.body.scatter_target(result) is None:
        return not is_tensor(held)
    return [use.operation for use in held.uses] == [op.body.yielded[result].owner]


def _play_kernel(op, operands, touched, memory, values):
    outputs = operands[len(operands) - len(op.results) :]
    inputs = {number: operands[number] for number, value in enumerate(op.operands) if is_tensor(value)}
    for number, view in inputs.items():
        assert view.buffer not in touched or memory.holds(view, values[op.operands[number]]), f"{op}: stale operand"
        for result, output in enumerate(outputs):
            is_apart = view.buffer not in touched or not np.shares_memory(memory[view], memory[output])
            assert is_apart or _may_alias(op, number, result, view == output), f"{op}: it reads what it writes"
    for result, output in zip(op.results, outputs, strict=True):
        target = op.body.scatter_target(result.index) if isinstance(op, kernel.RegionKernel) else None
        assert target is None or memory.holds(output, values[target]), f"{op}: it scatters into stale memory"
        assert not any(np.shares_memory(memory[output], memory[other]) for other in outputs[: result.index])
        memory[output][...] = values[result]


@np.errstate(all="ignore")
def check_memory(text, arguments, pipeline="to-kernels"):
    """Returns the plan. A donated argument changes, as in a call."""
    program = opfuse.compile(text, target="cpu", pipeline=pipeline)
    program = SimpleNamespace(module=copy_of(program.module), _donations=program._donations)
    to_regions(entry_function(program.module))  # lower-to-cuda starts with these two, which may add a kernel
    opfuse.Pipeline("derive-block-masks").run(program.module)
    function, values = entry_function(program.module), _values_of(program.module, arguments)
    values = {value: np.array(array) for value, array in values.items()}
    plan, events = _plan_of(program, arguments)
    memory = _Memory(plan, arguments)
    for op, operands, touched in events:
        if op is not None:
            _play_kernel(op, operands, touched, memory, values)
        else:
            source, target = (memory[view] for view in operands)
            assert not np.shares_memory(source, target), "a copy overlaps itself"
            target[...] = source

    returned = function.get_return_op().operands
    for view, value in zip(plan.results, returned, strict=True):
        assert memory.holds(view, values[value]) if isinstance(view, View) else view == values[value], "a wrong result"
    buffers = [view.buffer for view in plan.results if isinstance(view, View) and view.count]
    assert len(set(buffers)) == len(buffers), "two results alias"
    final = {number: returned[position] for position, number in program._donations.items()}
    for given, argument in zip(arguments, function.args, strict=True):
        expected = values[final.get(argument.index, argument)].reshape(np.shape(given))
        assert np.array_equal(np.asarray(given, expected.dtype), expected, equal_nan=True), "a wrong argument"
    return plan
