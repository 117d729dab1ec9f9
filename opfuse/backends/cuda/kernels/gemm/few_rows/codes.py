"""Brings a quantised product into the few-row GEMM's terms: 8-bit codes, and the scales that scales.cuh loads."""

import math
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.few_rows.configs import MAX_ROWS, STRIP_COLUMNS
from opfuse.backends.cuda.kernels.gemm.few_rows.launch import Scales
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import decoder_of
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, FactorParams, factors_of
from opfuse.backends.cuda.kernels.gemm.quantised.products import FactorsOfB, products_of, source_of
from opfuse.backends.cuda.kernels.gemm.quantised.scaled_codes import BLOCK, scaled_codes
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import GemmSpec
from opfuse.dialects.kernel.factor_spec import Node
from opfuse.support.elements import F32


class BlockScalesParams(Struct):
    a: Annotated[FactorParams, "typename OfA::Params"]
    b: Annotated[FactorsOfB, "FactorsOfB<First, Second>"]
    k_blocks: int
    columns: int


def problems_of_codes(plan: Plan, kernel: Kernel[GemmSpec]) -> tuple[list[Problem], Scales | None]:
    """Returns the problems with views of the codes for factors, or no problems if the factors lack that form.

    A may also be a plain tensor. This adds no launch.
    """
    factors = factors_of(kernel)
    a, *weights = factors.values()
    has_sizes = a.lines <= MAX_ROWS and 0 < a.k < 2**30 and len(a.shape) <= 4
    if not has_sizes or any(len(b.shape) != 2 or not 0 < b.lines < 2**30 for b in weights):
        return [], None
    split = {b: found for b in weights if (found := scaled_codes(b)) and found.lines_to_a_scale >= STRIP_COLUMNS}
    of_a = scaled_codes(a)
    views = {b: _rows(b, found.view) for b, found in split.items()}
    rows = _rows(a, of_a.view if of_a else a.operand)
    if len(split) < len(set(weights)) or None in views.values() or rows is None:
        return [], None

    products = products_of(plan, kernel, factors)
    problems = [
        replace(
            each.problem,
            a=_in_place_of(each.problem.a, rows),
            b=[_in_place_of(stand_in, views[b]) for b, stand_in in zip(each.b, each.problem.b, strict=True)],
        )
        for each in products
    ]
    if not any(each and each.is_scaled for each in (of_a, *split.values())):
        return problems, None
    first, parts = of_a.scale if of_a else _ones(a), []
    for product in products:
        own = [split[b].scale for b in product.b]
        names = (decoder_of(each, 1, 1).name for each in (first, own[0], own[-1]))
        b, n = FactorsOfB.of(own, product.problem.b), product.problem.domain[3]
        params = BlockScalesParams(a=first.params(), b=b, k_blocks=first.k, columns=n)
        parts.append(Component(instance("BlockScales", "Shape", *names), params))
    source = source_of(decoder_of(each, 1, 1) for each in (first, *(found.scale for found in split.values())))
    of_b = [view for b in weights for view in b.views]
    return problems, Scales(parts, source, first.pruned().views, of_b, _rows(first, of_a.scale_view if of_a else None))


def _rows(factor: Factor, view: View | None) -> View | None:
    """Returns a view of the factor's shape as a matrix of lines and k, if strides can describe that."""
    return view and view.permuted([*factor.line_axes, factor.k_axis]).reshaped((factor.lines, factor.k))


def _in_place_of(stand_in: View, rows: View | None) -> View:
    assert rows is not None
    strides = (*(lines * rows.strides[0] for lines in stand_in.strides[:3]), rows.strides[1])
    return replace(rows, shape=stand_in.shape, strides=strides)


def _ones(a: Factor) -> Factor:
    shape = math.prod(a.shape[:-1]), ceil_div(a.k, BLOCK)
    return Factor((Node("constant", F32, options=("1.0",)),), (), shape, 1, F32)
