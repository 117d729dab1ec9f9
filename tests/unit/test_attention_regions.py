"""What masks, sinks and the regions of kernel.attention mean, in each layout."""

import numpy as np
import pytest

import opfuse

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.standard_normal(shape) for shape in [(5, 2, 4), (6, 1, 4), (6, 1, 4)])
SLOPES, SINKS = np.array([0.5, 0.25]), np.array([1.0, -2.0])
IS_TOKEN = np.array([0, 1, 1, 1, 0, 1], bool)
PAGES = np.int32([[0, 1, 2], [2, 1, 0]])

# The operands before the sinks; and for each sequence its rows of q, its rows of K, and its keys' coordinates.
LAYOUTS = {
    "dense": ([Q[None], K[None], V[None]], [(range(5), range(6), range(6))]),
    "packed": (
        [Q, K, V, np.int32([0, 2, 5]), np.int32([0, 2, 6])],
        [(range(2), range(2), range(2)), (range(2, 5), range(2, 6), range(2, 6))],
    ),
    "paged": (
        [Q, K.reshape(3, 2, 1, 4), V.reshape(3, 2, 1, 4), np.int32([0, 2, 5]), PAGES, np.int32([3, 4])],
        [(range(2), range(3), range(3)), (range(2, 5), [4, 5, 2, 3], range(4))],
    ),
}
OPS = {"dense": "attention", "packed": "varlen_attention", "paged": "paged_attention"}

REGIONS = """
    score(%s: f64, %slope: f64) {
      %b = kernel.index {axis = 0} : () -> i64
      %q = kernel.index {axis = 2} : () -> i64
      %k = kernel.index {axis = 3} : () -> i64
      %0 = opf.mul %q, %k : (i64, i64) -> i64
      %1 = opf.shift_left %0, %b : (i64, i64) -> i64
      %2 = opf.cast %1 : (i64) -> f64
      %3 = opf.mul %2, %slope : (f64, f64) -> f64
      %4 = opf.sub %s, %3 : (f64, f64) -> f64
      kernel.yield %4 : f64
    }
    mask(%is_token: tensor<6xi1>) {
      %k = kernel.index {axis = 3} : () -> i64
      %0 = kernel.load %is_token, %k : (tensor<6xi1>, i64) -> i1
      kernel.yield %0 : i1
    }
"""


def type_of(x):
    element = {"float64": "f64", "float32": "f32", "int32": "i32", "bool": "i1"}[x.dtype.name]
    return f"tensor<{''.join(f'{size}x' for size in x.shape)}{element}>"


def program(op, attributes, operands, regions=""):
    names, types = [f"%x{number}" for number in range(len(operands))], [type_of(x) for x in operands]
    return f"""func.func @main({", ".join(map(": ".join, zip(names, types, strict=True)))}) -> {types[0]} {{
      %out = {op} {", ".join(names)} {{{attributes}}} : ({", ".join(types)}) -> {types[0]} {regions}
      return %out : {types[0]}
    }}"""


def run(op, attributes, operands, regions=""):
    text = str(opfuse.parse(program(op, attributes, operands, regions)))
    return opfuse.compile(text, target="cpu")(*operands).reshape(Q.shape)


def expected(sequences):
    out = np.zeros(Q.shape)
    for batch, (rows, stored, keys) in enumerate(sequences):
        for row in rows:
            scores = Q[row] @ K[stored, 0].T / 2 - SLOPES[:, None] * (row * np.array(keys) << batch)
            weights = np.exp(scores) * IS_TOKEN[keys]
            out[row] = weights @ V[stored, 0] / (weights.sum(1) + np.exp(SINKS))[:, None]
    return out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_regions_and_sinks(layout):
    operands, sequences = LAYOUTS[layout]
    operands = [*operands, SINKS, SLOPES[:, None, None], IS_TOKEN]
    found = run("kernel.attention", f'layout = "{layout}", sinks', operands, REGIONS)
    np.testing.assert_allclose(found, expected(sequences))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_operand_has_the_coordinates_of_the_regions(layout):
    operands, sequences = LAYOUTS[layout]
    batch, head, query, key = np.indices((len(sequences), 2, 5, 6))
    bias = np.where(IS_TOKEN, -SLOPES[head] * (query * key << batch), -np.inf)
    np.testing.assert_allclose(run(f"opf.{OPS[layout]}", "sinks", [*operands, bias, SINKS]), expected(sequences))


def test_a_row_of_fills_averages_every_value():
    operands = [*LAYOUTS["dense"][0], SLOPES[:, None, None], IS_TOKEN]
    found = run("kernel.attention", 'layout = "dense", causal = "top_left", fill = -1.0e9', operands, REGIONS)
    np.testing.assert_allclose(found[:2, 0], [V[:, 0].mean(0), V[1, 0]])


@pytest.mark.parametrize(
    ("attributes", "regions", "message"),
    [
        ("", REGIONS.replace("yield %4 : f64", "yield %1 : i64"), "expected the region 'score' to yield one f64"),
        ("", REGIONS.replace("axis = 0", "axis = 4"), "has no axis 4"),
        (", sinks", REGIONS, r"expected the operands q, k, v, q_starts, k_starts, parents\?, mask\?, sinks"),
        (", fill = -1.0", REGIONS, "expected 'fill' to be finite, and only with the dense layout"),
    ],
)
def test_mistakes(attributes, regions, message):
    operands = [*LAYOUTS["packed"][0], SLOPES[:, None, None], IS_TOKEN]
    with pytest.raises(opfuse.OpfuseError, match=message):
        run("kernel.attention", f'layout = "packed"{attributes}', operands, regions)
