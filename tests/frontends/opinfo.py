"""Runs one of torch's OpInfo samples through the back end, without Dynamo, and compares it with eager torch."""

import random
from contextlib import suppress
from dataclasses import dataclass

import torch
from functorch.compile import aot_function, make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import opfuse
from opfuse.frontends.torch.decompositions import decompositions
from opfuse.frontends.torch.nodes import element_for, name_of
from opfuse.frontends.torch.partition import Partition

ABSOLUTE_TOLERANCE = 1e-5  # that of torch.testing.assert_close, for all three types

# The differences that docs/frontends.md allows, beside extra precision along a chain.
# A float that the integer type cannot hold saturates, and NaN gives 0. In torch both are undefined.
CASTS_TO_INTEGERS = {"char", "short", "int", "long"}
# torch leaves the order of equal elements open, and opfuse's is stable. The number is the position of `dim`.
UNORDERED_TIES = {"topk": 1, "sort": 0, "argsort": 0}
# The mean of a row with an infinity is that infinity. Eager's Welford update gives NaN unless the infinity is last.
WELFORD = {"var_mean", "std_mean", "native_group_norm"}
# A group norm applies its weight and bias to the normalised values. Eager first merges them with the statistics.
SCALED_AFTERWARDS = {"native_group_norm", "nn.functional.group_norm"}
# torch's own decomposition differs from its kernel where an input is NaN, infinite or the largest finite number.
# opfuse follows the trace, so there the oracle is the traced graph, run by torch.
DECOMPOSED_DIFFERENTLY = {"_softmax_backward_data", "std", "std_mean"} | {
    f"nn.functional.{name}"
    for name in (
        "batch_norm",
        "instance_norm",
        "interpolate",
        "upsample_bilinear",
        "multi_margin_loss",
        "multilabel_margin_loss",
    )
}
# On this kind of device, one of torch's trace and its kernel keeps channels last, and the other is contiguous.
TRACED_IN_ANOTHER_ORDER = {
    "nn.functional.interpolate": "cuda",
    "nn.functional.upsample_bilinear": "cuda",
    "nn.functional.max_pool1d": "cpu",
}
# Padding is zeros, which a weight that is not finite turns into NaN. Some of torch's kernels skip the padding.
PAD_WITH_ZEROS = {"nn.functional.conv1d", "nn.functional.conv2d"}
# Their samples repeat an index, with equal values. If one of those is changed, either may win on a GPU.
REPEAT_INDICES = {f"nn.functional.max_unpool{rank}d" for rank in (1, 2, 3)}


class Untraceable(Exception):
    """torch itself cannot trace the sample."""


@dataclass
class Case:
    """An op with fixed non-tensor arguments, as a function of its tensors."""

    op: object
    leaves: list
    structure: object

    @classmethod
    def of(cls, op, *args, **kwargs):
        return cls(op, *tree_flatten((args, kwargs)))

    @property
    def tensors(self):
        return [each for each in self.leaves if isinstance(each, torch.Tensor)]

    def with_tensors(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(each, torch.Tensor) else each for each in self.leaves]
        return Case(self.op, leaves, self.structure)

    def arguments(self):
        return tree_unflatten(self.leaves, self.structure)

    def __call__(self, *tensors):
        args, kwargs = self.with_tensors(tensors).arguments()
        return [each for each in tree_leaves(self.op(*args, **kwargs)) if isinstance(each, torch.Tensor)]

    def __str__(self):
        return str(tree_unflatten(list(map(_described, self.leaves)), self.structure))


def _described(x):
    return f"{x.dtype}{list(x.shape)} with strides {x.stride()}" if isinstance(x, torch.Tensor) else x


class Compiled:
    """A case that has been traced, partitioned and run once. It records what stayed in torch."""

    def __init__(self, case, target):
        self.case, self._target = case, target
        self.programs, self.left_in_torch, self._graph = 0, [], None
        self._function = aot_function(
            lambda *tensors: case(*tensors),
            self._partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
        try:
            self(case.tensors)
        except Exception as error:
            if self._graph is not None:
                raise
            raise Untraceable from error

    @property
    def is_whole(self):
        """Whether opfuse did all the work, and there was some."""
        return self.programs > 0 and not self.left_in_torch

    def __call__(self, tensors):
        return self._function(*map(copy_of, tensors))

    def in_torch(self, tensors):
        """Returns the results of the traced graph when torch runs it."""
        return self._graph(*map(copy_of, tensors))

    def is_traced_with(self, strides):
        return any(node.meta["val"].stride() == strides for node in self._graph.graph.output_node().all_input_nodes)

    def _partition(self, graph, _):
        self._graph = graph
        with unset_fake_temporarily():
            partition = Partition(graph, self._program, lambda node, _: self.left_in_torch.append(name_of(node)))
            return make_boxed_func(partition.run().forward)

    def _program(self, module, device, products):
        self.programs += 1
        program, first = opfuse.compile(module, target=self._target), torch.empty(0, dtype=torch.int8, device=device)
        return lambda *arguments: tree_leaves(program(first, *arguments))


def copy_of(x):
    """Returns a copy with the same strides and offset."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def special_values(dtype):
    info = torch.finfo(dtype)
    subnormal = info.tiny * info.eps
    return [torch.nan, torch.inf, -torch.inf, -0.0, info.max, info.min, info.tiny, subnormal, -info.tiny / 2]


def with_value(tensors, value, dtype, rng: random.Random):
    """Returns copies of the tensors, with the value at one random place in one of those that have the dtype."""
    copies = list(map(copy_of, tensors))
    if candidates := [x for x in copies if x.dtype is dtype and x.numel()]:
        x = rng.choice(candidates)
        x[tuple(map(rng.randrange, x.shape))] = value
    return copies


def permuted(x):
    """Returns the same values in another memory order: channels last from rank 3 on, and column major for rank 2."""
    if x.ndim < 2:
        return x
    axis = int(x.ndim > 2)
    return x.movedim(axis, -1).clone(memory_format=torch.contiguous_format).movedim(-1, axis)


def _agrees(result, expected, *, is_elementwise):
    """Returns, for each element, whether the result is within its type's documented bound of the expected value.

    NaN and infinities must match. Unless the op is elementwise, the bound is also relative to the tensor's root mean
    square, since the error of a sum does not shrink where its terms cancel.
    """
    if not result.is_floating_point():
        return result == expected
    tolerance, result, expected = element_for(result.dtype).tolerance, result.double(), expected.double()
    size = expected.abs()
    if not is_elementwise:
        size = size.maximum(expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    is_close = expected.isfinite() & ((result - expected).abs() <= tolerance * size + ABSOLUTE_TOLERANCE)
    return is_close | (result == expected) | (result.isnan() & expected.isnan())


def _significant_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


def _with_extra_precision(compiled, tensors, number, expected):
    """Yields eager's result when it computes in a wider type. Fusion may carry extra precision along a chain."""
    for wider in (torch.float32, torch.float64) if expected.is_floating_point() else ():
        widened = [
            copy_of(x).to(wider) if x.is_floating_point() and x.itemsize < wider.itemsize else x for x in tensors
        ]
        with suppress(RuntimeError):  # the op has no kernel for the wider type, or its `dtype` argument no longer fits
            yield compiled.case(*map(copy_of, widened))[number].to(expected.dtype)


def _allowed_values(compiled, tensors, number, results, expected):
    """Yields the values that a result may have: eager's, then those of each documented difference that applies."""
    name, result, eager = compiled.case.op.name, results[number], expected[number]
    yield eager
    for wide in _with_extra_precision(compiled, tensors, number, eager):
        yield wide
        if any(map(_is_extreme, tensors)):  # a NaN that a wider type avoids comes from an intermediate's overflow
            yield result.where(eager.isnan() & ~wide.isnan(), eager)
    if name in CASTS_TO_INTEGERS and tensors[0].is_floating_point():
        limits, x = torch.iinfo(eager.dtype), tensors[0].double()
        yield eager.masked_fill(x >= limits.max, limits.max).masked_fill(x <= limits.min, limits.min).where(x == x, 0)
    if name in UNORDERED_TIES and not result.is_floating_point():
        x, (_, *args), kwargs = tensors[0], *compiled.case.arguments()
        dim = kwargs.get("dim", args[UNORDERED_TIES[name]] if len(args) > UNORDERED_TIES[name] else -1)
        ours, theirs = x.gather(dim, result), x.gather(dim, eager)
        if result.sort(dim).values.diff(dim=dim).all() if result.ndim else True:
            yield result.where((ours == theirs) | (ours.isnan() & theirs.isnan()), eager)
    if any(map(_is_extreme, tensors)):
        if name in WELFORD and number == 1:
            yield result.where(result.isinf() & eager.isnan(), eager)
        if name in SCALED_AFTERWARDS and number == 0:
            yield _scaled_afterwards(compiled.case.with_tensors(tensors))
        if name in PAD_WITH_ZEROS and not tensors[1].isfinite().all():
            yield result.where(result.isnan(), eager)
        if name.endswith("scaled_dot_product_attention") and compiled.case.arguments()[1].get("is_causal"):
            yield _with_hidden_keys_skipped(compiled.case.with_tensors(tensors))
        if name in DECOMPOSED_DIFFERENTLY:
            yield compiled.in_torch(tensors)[number]


def _with_hidden_keys_skipped(case):
    """Causal attention in which a hidden score has no effect. Eager adds -inf to it, which turns inf into NaN."""
    (q, k, v), kwargs = case.arguments()
    if kwargs.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.float() @ k.float().mT * (kwargs.get("scale") or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v.float()).to(q.dtype)


def _scaled_afterwards(case):
    (x, *args), kwargs = case.arguments()
    is_native = case.op.name == "native_group_norm"
    given = (
        dict(
            zip(
                ("weight", "bias", "n", "c", "pixels", "groups", "eps") if is_native else ["groups"], args, strict=False
            )
        )
        | kwargs
    )
    y = torch.nn.functional.group_norm(x.double(), given.get("groups") or given["group"], eps=given.get("eps", 1e-5))
    weight, bias = (given.get(name) for name in ("weight", "bias"))
    y = y.movedim(1, -1) * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y.movedim(-1, 1).to(x.dtype)


def _is_extreme(x):
    """Returns whether x holds NaN, an infinity, or its type's largest finite number."""
    return x.is_floating_point() and not (x.abs() < torch.finfo(x.dtype).max).all()


def differences(compiled, tensors, expected, *, is_elementwise):
    """Yields a description of each way in which the compiled case differs from eager's results."""
    results = compiled(tensors)
    for number, (result, eager) in enumerate(zip(results, expected, strict=True)):
        if (result.dtype, result.shape, result.device) != (eager.dtype, eager.shape, eager.device):
            yield f"result {number} is {_described(result)}, not {_described(eager)}"
            continue
        # torch's tracing and its kernels may disagree on strides that address nothing. Then the trace counts.
        may_differ = _significant_strides(result) == _significant_strides(eager)
        may_differ |= TRACED_IN_ANOTHER_ORDER.get(compiled.case.op.name) == result.device.type
        if result.stride() != eager.stride() and not (may_differ and compiled.is_traced_with(result.stride())):
            yield f"result {number} is {_described(result)}, not {_described(eager)}"
        is_right = torch.full(result.shape, "empty" in compiled.case.op.name, device=result.device)
        for allowed in _allowed_values(compiled, tensors, number, results, expected):
            is_right |= _agrees(result, allowed, is_elementwise=is_elementwise)
            if is_right.all():
                break
        else:
            at = tuple((~is_right).nonzero()[0].tolist())
            inputs = [x[at].item() for x in tensors if x.shape == result.shape]
            yield f"result {number} at {at} is {result[at].item()}, not {eager[at].item()}; the inputs there: {inputs}"
