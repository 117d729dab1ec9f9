"""Constant arguments: what depends on them alone runs once, and nothing else changes."""

import inspect
import re

import numpy as np
import pytest

import opfuse
from opfuse.dialects import kernel
from opfuse.reference.inputs import argument_names
from opfuse.text.module import functions
from tests import programs
from tests.programs import assert_matches_reference, random


def trace(body, *arguments, **options):
    """The program's text, with its arguments named as the body's are."""
    names = list(inspect.signature(body).parameters)[1:]
    return re.sub(r"%arg(\d+)", lambda found: f"%{names[int(found[1])]}", programs.trace(body, *arguments, **options))


def check_frozen(run, text, arguments, names, **options):
    """Runs the program twice with these arguments constant, and returns the kinds of the kernels that a call runs."""
    given = dict(zip(argument_names(functions(opfuse.parse(text))[0]), arguments, strict=True))
    program = run.compile(text, constants={name: given.pop(name) for name in names}, **options)
    for _ in range(2):
        copies = [np.copy(each) if isinstance(each, np.ndarray) else each for each in given.values()]
        assert_matches_reference(text, arguments, run.call(program, *copies) if given else [program()], False)
    return [op.name.removeprefix("kernel.") for op in program.module.walk() if isinstance(op, kernel.KernelOp)]


def adapted(ops, w, x, down, up):
    merged = ops.cast(ops.add(w, ops.matmul(up, down)), type="24x37xf16")
    return ops.matmul(x, ops.transpose(merged, perm=[1, 0]))


ADAPTED = random("24x37xf32"), random("5x37xf16", 1), random("2x37xf32", 2), random("24x2xf32", 3)


def test_a_merged_and_cast_weight_is_made_once(run):
    assert check_frozen(run, trace(adapted, *ADAPTED), ADAPTED, ["up", "w", "down"]) == ["gemm"]


def test_only_the_promised_arguments_are_constant(run):
    program = run.compile(text := trace(adapted, *ADAPTED), constants={"down": ADAPTED[2], "up": ADAPTED[3]})
    for w in (ADAPTED[0], -ADAPTED[0]):
        assert_matches_reference(text, [w, *ADAPTED[1:]], run.call(program, w, ADAPTED[1]), False)


def test_constants_of_open_sizes(run):
    def body(ops, x, w):
        return ops.matmul(x, ops.cast(w, type="?x?xf16"))

    arguments = random("3x40xf16"), random("40x9xf32", 1)
    assert check_frozen(run, trace(body, "?x?xf16", "?x?xf32"), arguments, ["w"]) == ["gemm"]


def test_constants_that_are_already_on_the_device(run):
    w, x, down, up = ADAPTED
    constants = {"w": run.place(w), "down": down, "up": run.place(up)}
    program = run.compile(text := trace(adapted, *ADAPTED), constants=constants)
    assert_matches_reference(text, ADAPTED, run.call(program, x), False)
    assert isinstance(program(x), np.ndarray)


def test_results_and_updates_leave_a_constant_as_it_was(run):
    def body(ops, rows, w, at):
        doubled = ops.add(w, w)
        flat = ops.reshape(ops.transpose(w, perm=[1, 0]), type="24xf32")
        return w, doubled, flat, ops.put(w, at, rows, axis=0), ops.put(doubled, at, rows, axis=0)

    rows, w = random("1x4xf32"), random("6x4xf32", 1)
    text = trace(body, rows, w, "1xi32")
    program = run.compile(text, constants={"w": w.copy()})
    first = program(run.place(rows), run.place(np.int32([0])))
    for result in first if run.target == "cpu" else ():
        result[...] = 0
    at = np.int32([3])
    assert_matches_reference(text, [rows, w, at], run.call(program, rows, at), False)


def test_a_repacked_weight_serves_every_size(run):
    def body(ops, x, w):
        return ops.matmul(x, ops.reshape(ops.transpose(w, perm=[1, 0, 2]), type="66x35xf16"))

    w = random("6x11x35xf16", 1, 0.1)
    program = run.compile(text := trace(body, "?x66xf16", w), constants={"w": w})
    for rows in (200, 3, 70):
        x = random(f"{rows}x66xf16")
        assert_matches_reference(text, [x, w], run.call(program, x), False)


def test_every_argument_may_be_constant_and_one_may_be_donated_after_them(run):
    def body(ops, w, pool, at):
        return ops.put(pool, at, ops.exp(w), axis=0)

    arguments = random("2x4xf32"), random("5x4xf32", 1), np.int32([4, 1])
    check_frozen(run, trace(body, *arguments, donate=[1]), arguments, ["w", "at"], checked=True)
    assert check_frozen(run, trace(body, *arguments), arguments, ["w", "pool", "at"]) == []


@pytest.mark.parametrize(
    "constants, message",
    [
        ({"dwn": ADAPTED[2]}, "the constant 'dwn' is not an argument of @main; did you mean 'down'?"),
        ({"w": ADAPTED[1]}, "expected the argument 'w' to have f32 elements, got f16"),
        ({"w": ADAPTED[2]}, r"expected the argument 'w' to be tensor<24x37xf32>, got shape \[2, 37\]"),
        ({"w": "w.npy"}, "expected the argument 'w' to be an array, got str"),
        ({"x": ADAPTED[1]}, "the argument 'x' is donated, so it cannot be a constant"),
        (["w"], "expected constants to map arguments' names to arrays, got list"),
    ],
)
def test_a_wrong_constant(constants, message):
    def body(ops, w, x, down):
        return ops.neg(x)

    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.compile(trace(body, *ADAPTED[:3], donate=[1]), target="cpu", constants=constants)


def test_a_call_cannot_give_a_constant():
    w, x, down, up = ADAPTED
    program = opfuse.compile(trace(adapted, *ADAPTED), target="cpu", constants={"w": w, "down": down, "up": up})
    with pytest.raises(opfuse.OpfuseError, match="'w' is a constant, so a call cannot give it"):
        program(x, w=w)
    with pytest.raises(opfuse.OpfuseError, match=r"takes 1 argument \(x\) besides its constants, got 4"):
        program(*ADAPTED)


def test_a_weight_is_repacked_once_for_all_plans(stand_in):
    text = trace(lambda ops, x, w: ops.matmul(x, w), "?x1024xf16", "1024x1001xf16")
    program = opfuse.compile(text, target="sm_90a", constants={"w": random("1024x1001xf16")})
    counts = []
    for rows in (300, 300, 700):
        program(stand_in.place(random(f"{rows}x1024xf16")))
        counts.append(len(stand_in.launches))
    assert counts == [2, 3, 4]


@pytest.mark.parametrize("rows", [1, 5])
def test_a_row_major_weight_is_transposed_for_few_rows(run, rows):
    def body(ops, x, gain, w):
        return ops.matmul(ops.rms_norm(x, gain, eps=1e-6), w)

    arguments = random(f"{rows}x512xbf16"), random("512xbf16", 1), random("512x1024xbf16", 2, 0.05)
    assert check_frozen(run, trace(body, *arguments), arguments, ["gain", "w"]) == ["reduce", "gemm"]


def test_with_no_arrays_in_the_call_results_are_always_on_the_host(stand_in):
    program = opfuse.compile(
        trace(lambda ops, w: ops.neg(w), "4xf32"), target="sm_90a", constants={"w": random("4xf32")}
    )
    assert [type(program()) for _ in range(3)] == [np.ndarray] * 3
