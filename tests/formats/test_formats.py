"""Each program in examples/quantised gives the result of its format's own library, on a layer that it packed."""

from pathlib import Path

import numpy as np
import pytest

import opfuse
from opfuse.cli.run import main
from opfuse.reference.compare import compare
from opfuse.reference.files import read_array
from opfuse.reference.inputs import argument_names, weights_in
from opfuse.support.elements import F32, element_of
from opfuse.text.module import functions
from tests.programs import ROOT

STORED = Path(__file__).parent / "stored"
EXAMPLES = ROOT / "examples" / "quantised"
LAYERS = sorted(path.stem for path in STORED.iterdir())


def test_every_example_has_a_layer():
    assert {path.stem for path in EXAMPLES.glob("*.mlir")} <= set(LAYERS)


@pytest.mark.parametrize("is_constant", [False, True], ids=["arguments", "constants"])
@pytest.mark.parametrize("name", LAYERS)
def test_examples_match_their_libraries(run, name, is_constant):
    (program, entry, *_), path = f"{name}.main".split("."), STORED / f"{name}.safetensors"
    text = (EXAMPLES / f"{program}.mlir").read_text()
    function = next(each for each in functions(opfuse.parse(text)) if each.sym_name.data == entry)
    arrays = weights_in(path, function)
    constants = {key: run.place(each) for key, each in arrays.items() if is_constant and key != "x"}
    given = (arrays[key] for key in argument_names(function) if key not in constants)
    (result,) = run.call(run.compile(text, entry=entry, constants=constants), *given)
    assert compare([result], [read_array(path, "y", F32)], element_of(result).tolerance / 2).mismatch is None


def test_the_command_reads_and_writes_fp8(tmp_path):
    program, path = tmp_path / "turn.mlir", STORED / "fp8_rows.safetensors"
    program.write_text("""
        func.func @main(%weight: tensor<32x256xf8E4M3FN>) -> tensor<256x32xf8E4M3FN> {
          %0 = opf.transpose %weight {perm = [1, 0]} : (tensor<32x256xf8E4M3FN>) -> tensor<256x32xf8E4M3FN>
          return %0 : tensor<256x32xf8E4M3FN>
        }""")
    assert not main([str(program), "--target", "cpu", "--check", "--weights", str(path), "-o", str(tmp_path / "y.npz")])
    expected = pytest.importorskip("safetensors.torch").load_file(path)["weight"].float().numpy()
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["result0"], expected.T)
