"""The decompositions that reduce other ATen ops to those that opfuse translates."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table, get_decompositions
from torch._dispatch.python import no_python_dispatcher
from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from opfuse.frontends.torch import translators  # noqa: F401 (it fills the table)
from opfuse.frontends.torch.convolutions import split_off_bias
from opfuse.frontends.torch.scatters import bincount
from opfuse.frontends.torch.strides import hint, memory_order
from opfuse.frontends.torch.table import translator_for
from opfuse.support.plugins import TORCH_OPS, load_installed

Decomposition = Callable[..., Any]
aten = torch.ops.aten

_ALSO_DECOMPOSED = (
    *(aten.elu, aten.leaky_relu, aten.hardtanh, aten.ldexp),
    *(aten.narrow_copy, aten.permute_copy, aten.view_copy.default, aten.unbind_copy),
    *(aten.linalg_vector_norm, aten.dist, aten.addmv, aten._addmm_activation),
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit,  # a functional graph may not hold it
)


def _roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> torch.Tensor:
    """Swaps two slices of a permuted tensor, since those can be transposed in tiles, which a gather cannot."""
    is_plain = len(shifts) == len(dims) == 1 and all(isinstance(each, int) for each in (*shifts, *x.shape))
    if not is_plain or not x.numel() or memory_order(x)[-1:] in ([], [x.ndim - 1]):
        return decomposition_table[aten.roll.default](x, shifts, dims)
    return torch.cat(x.tensor_split([-shifts[0] % x.shape[dims[0]]], dims[0])[::-1], dims[0])


_OWN: dict[Any, Decomposition] = {
    aten.bincount.default: bincount,
    aten.convolution.default: split_off_bias,
}
_LOGICAL: dict[Any, Decomposition] = {
    aten.logical_and.default: lambda a, b: a.bool() & b.bool(),
    aten.logical_or.default: lambda a, b: a.bool() | b.bool(),
    aten.logical_xor.default: lambda a, b: a.bool() ^ b.bool(),
}


def decompositions(for_export: bool = False) -> dict[Any, Decomposition]:
    """Returns the decompositions to trace with: torch's default ones, except for the ops that have a translator.

    `for_export` adds those of composite ops, such as linear, which torch.export would otherwise keep whole.
    """
    load_installed()
    return _decompositions(for_export, frozenset(TORCH_OPS))


@cache
def _decompositions(for_export: bool, plugins_ops: frozenset[str]) -> dict[Any, Decomposition]:
    composites = torch.export.default_decompositions().materialize() if for_export else {}
    table = {**_core_decompositions(), **composites, **get_decompositions(_ALSO_DECOMPOSED), **_LOGICAL}
    table[aten.roll.default] = _roll
    return _OWN | {
        op: decompose if for_export or not _is_safe_to_run(op) else partial(_decompose_in_eager_order, op, decompose)
        for op, decompose in table.items()
        if translator_for(op) is None
    }


def _core_decompositions() -> dict[Any, Decomposition]:
    """Returns `core_aten_decompositions` without most composite ops, which tracing takes apart anyway.

    Listing those means loading each of torch's ops, which takes a seventh of a second.
    """
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    in_python = [op for op in decomposition_table if composite in getattr(op, "py_kernels", ())]
    with_kernels = [op for op in in_python if op not in PRESERVED_ATEN_CIA_OPS] + [aten.native_channel_shuffle.default]
    return {op: op.decompose for op in with_kernels} | dict(_core_aten_decompositions_post_autograd())


def _is_safe_to_run(op: Any) -> bool:
    """Returns whether the op only computes new tensors: it is no view, mutates nothing and draws no random numbers."""
    is_plain = isinstance(op, torch._ops.OpOverload) and not op.is_view and not op._schema.is_mutable
    return is_plain and torch.Tag.nondeterministic_seeded not in op.tags


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _decompose_in_eager_order(op: Any, decompose: Decomposition, /, *args: Any, **kwargs: Any) -> Any:
    """Decomposes an op, and returns its results with the memory order that the op's own kernel gives them.

    A decomposition often gives another order, such as contiguous where the kernel keeps channels last. torch has no
    way to ask for the kernel's order, so the op is run once on zeros, unless all the tensors are row-major.
    """
    results = decompose(*args, **kwargs)
    tensors = _tensors((args, kwargs, results))
    if results is NotImplemented or any(each.layout is not torch.strided or each.is_nested for each in tensors):
        return results
    if all(memory_order(each) == list(range(each.ndim)) for each in tensors):
        return results
    if not all(hint(size) for each in tensors for size in each.shape):  # 0 is no valid index into an empty axis
        return results
    try:
        with _disable_current_modes(), no_python_dispatcher():
            real_args, real_kwargs = tree_map(_real_example, (args, kwargs))
            eager, _ = tree_flatten(op(*real_args, **real_kwargs))
    except (RuntimeError, TypeError):  # the kernel refuses zeros, memory is short, or a size depends on data
        return results
    leaves, structure = tree_flatten(results)
    return tree_unflatten(list(map(_with_order_of, leaves, eager)), structure)


def _real_example(x: Any) -> Any:
    """Returns real zeros with a fake tensor's layout, or the value that a symbolic number had in the first call."""
    if not isinstance(x, torch.Tensor):
        return hint(x)
    sizes, strides = list(map(hint, x.shape)), list(map(hint, x.stride()))
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.zeros(span, dtype=x.dtype, device=x.device).as_strided(sizes, strides)


def _with_order_of(x: Any, eager: Any) -> Any:
    """Returns x with its axes in the same memory order as `eager`'s."""
    if len(_tensors((x, eager))) < 2 or x.ndim != eager.ndim or memory_order(x) == memory_order(eager):
        return x
    return aten.copy.default(torch.empty_permuted(x.shape, memory_order(eager), dtype=x.dtype, device=x.device), x)
