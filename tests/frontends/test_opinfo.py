"""Eager torch is the oracle for the samples in its own OpInfo database: values, dtypes, shapes and strides.

opinfo_names.txt lists the OpInfos that opfuse compiles with no op left in torch. Each sample runs with its own inputs,
and again with each non-finite or extreme value put into them. Half of the samples get inputs that are not contiguous.

By default each OpInfo gets one seeded sample, in one seeded type. OPFUSE_OPINFO_SEED chooses others.
OPFUSE_OPINFO_SAMPLES=N runs N samples of each in every type, and "all" runs them all. Either also checks the list.
"""

import math
import os
import random
from functools import cache
from pathlib import Path

import pytest

from tests.targets import skip_unless_available

torch = pytest.importorskip("torch")
opinfo = pytest.importorskip("tests.frontends.opinfo")
pytestmark = pytest.mark.filterwarnings("ignore")

SEED, SAMPLES = os.environ.get("OPFUSE_OPINFO_SEED", "0"), os.environ.get("OPFUSE_OPINFO_SAMPLES")
NAMES = (Path(__file__).parent / "opinfo_names.txt").read_text().split()
# These compile whole, but the comparison does not suit them. The losses subtract nearly equal rounded values, which
# magnifies the roundings that fusion drops. The trace of the other two differs from eager in its NaNs or its strides.
UNLISTED = {"_native_batch_norm_legit"} | {
    f"nn.functional.{name}"
    for name in (
        "binary_cross_entropy_with_logits",
        "multilabel_soft_margin_loss",
        "triplet_margin_loss",
        "triplet_margin_with_distance_loss",
        "one_hot",
    )
}
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def database():
    """Returns torch's module of OpInfos. It takes seconds to import, so collecting these tests does not."""
    return pytest.importorskip("torch.testing._internal.common_methods_invocations", exc_type=ImportError)


@cache
def ops_by_name():
    return {op.full_name: op for op in database().op_db}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def dtypes_of(op, device):
    """Returns those of the three float types that the op takes, or int64 if it takes none."""
    supported = op.supported_dtypes(device)
    return [dtype for dtype in FLOATS if dtype in supported] or [torch.int64] * (torch.int64 in supported)


def is_elementwise(op):
    return isinstance(op, database().UnaryUfuncInfo | database().BinaryUfuncInfo)


def samples_of(op, device, dtype, rng):
    """Returns the op's samples in a seeded order, but with those that have no elements last."""
    torch.manual_seed(rng.getrandbits(32))
    samples = op.sample_inputs(device, dtype, set_seed=False)
    cases = [opinfo.Case.of(op, each.input, *each.args, **each.kwargs) for each in samples]
    cases = [case for case in cases if all(x.layout is torch.strided for x in case.tensors)]
    cases = [case.with_tensors(map(opinfo.permuted, case.tensors)) if rng.random() < 0.5 else case for case in cases]
    rng.shuffle(cases)
    return sorted(cases, key=lambda case: not all(x.numel() for x in case.tensors))


def grid_of(op, device, dtype):
    """Returns a case that gives an elementwise op every combination of special and a few ordinary values."""
    values = [*opinfo.special_values(dtype), 0, 1, -1, 0.1, 0.5, 1.5, -2.5, 3, 100.5]
    operands = [torch.tensor(values, dtype=dtype, device=device)]
    if isinstance(op, database().BinaryUfuncInfo):
        operands = [each.contiguous() for each in torch.meshgrid(operands * 2, indexing="ij")]
    return opinfo.Case.of(op, *operands, **op.sample_kwargs(device, dtype, operands[0])[0])


def eager_results(case, tensors):
    """Returns None where eager torch refuses the inputs."""
    try:
        return case(*map(opinfo.copy_of, tensors))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def compiled_whole(cases, target):
    """Yields the cases that eager torch runs and opfuse compiles with no op left in torch."""
    for case in cases:
        try:
            if eager_results(case, case.tensors) is not None and (compiled := opinfo.Compiled(case, target)).is_whole:
                yield compiled
        except opinfo.Untraceable:
            continue


def check(compiled, dtype, rng):
    case = compiled.case
    inputs = {"its own inputs": case.tensors}
    would_race = case.op.name in opinfo.REPEAT_INDICES and case.tensors[0].is_cuda
    if any(x.dtype is dtype and x.is_floating_point() for x in case.tensors) and not would_race:
        for value in opinfo.special_values(dtype):
            tensors = opinfo.with_value(case.tensors, value, dtype, rng)
            # Where torch raises on the CPU, it may hit a device-side assertion on a GPU, which ends all later tests.
            if not any(x.is_cuda for x in tensors) or eager_results(case, [x.cpu() for x in tensors]) is not None:
                inputs[f"{value} in an input"] = tensors
    for label, tensors in inputs.items():
        if (expected := eager_results(case, tensors)) is not None:
            found = list(opinfo.differences(compiled, tensors, expected, is_elementwise=is_elementwise(case.op)))
            assert not found, f"{found[0]}, with {label}, for {case}"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a"])
def test_matches_eager(target, name):
    skip_unless_available(target)
    device, rng = "cpu" if target == "cpu" else "cuda", random.Random(f"{SEED} {name}")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    if (op := ops_by_name().get(name)) is None or not (dtypes := dtypes_of(op, device)):
        pytest.skip(f"torch {torch.__version__} has no such OpInfo for {device}")
    rng.shuffle(dtypes)
    limit, checked = math.inf if SAMPLES == "all" else int(SAMPLES or 1), 0
    for dtype in dtypes:
        if is_elementwise(op) and dtype.is_floating_point:
            for compiled in compiled_whole([grid_of(op, device, dtype)], target):
                check(compiled, dtype, rng)
        for number, compiled in enumerate(compiled_whole(samples_of(op, device, dtype, rng), target), 1):
            check(compiled, dtype, rng)
            checked += 1
            if number >= limit:
                break
        if checked and not SAMPLES:
            break
    if not checked and device == "cuda":  # the list is made on the CPU, where torch may dispatch to other ops
        pytest.skip("on CUDA, every sample has an op that opfuse lacks")
    assert checked, "every sample left an op in torch"


@pytest.mark.skipif(not SAMPLES, reason="traces every OpInfo: set OPFUSE_OPINFO_SAMPLES")
def test_the_list_has_every_opinfo_that_compiles_whole():
    rng = random.Random(SEED)
    missing = [
        name
        for name, op in ops_by_name().items()
        if name not in {*NAMES, *UNLISTED} and not name.startswith("jiterator")  # those assert that there is a GPU
        for dtype in dtypes_of(op, "cpu")[:1]
        if any(
            compiled_whole(
                [case for case in samples_of(op, "cpu", dtype, rng)[:3] if all(x.numel() > 1 for x in case.tensors)],
                "cpu",
            )
        )
    ]
    assert not missing, " ".join(missing)
