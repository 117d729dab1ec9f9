"""The commands as processes: their standard streams, file permissions and Ctrl-C."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from opfuse.cli import opt, run
from tests.programs import ROOT

RELU = """func.func @main(%h: tensor<?xf32>) -> tensor<?xf32> {
  %0 = opf.relu %h : (tensor<?xf32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}
"""
LARGE = f'func.func @main() attributes {{my.text = "{"x" * 200_000}"}} {{ return }}'
OPT = f"{sys.executable} -B -m opfuse.cli.opt"
NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("a.mlir").write_text(RELU)
    Path("large.mlir").write_text(LARGE)


def shell(line):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True)


@pytest.mark.parametrize(
    "line, message",
    [(f"ulimit -f 8; {OPT} large.mlir > out", "File too large"), (f"{OPT} large.mlir | head -c 10", None)],
    ids=["limit", "head"],
)
def test_a_short_write_fails_when_unbuffered(line, message):
    done = shell(f"export PYTHONUNBUFFERED=1; {line}")
    assert done.returncode == 1
    assert done.stderr == (f"error: cannot write standard output: {message}\n" if message else "")


@pytest.mark.parametrize("flag", ["--help", "--version", "--list-passes"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_reports_that_cannot_be_written_fail(capsys, monkeypatch, flag, is_closed):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None if is_closed else full)
        assert opt.main([flag]) == run.main(["a.mlir", "--target", "cpu"]) == 1
    assert capsys.readouterr().err.count("error: cannot write standard output") == 2


@pytest.mark.parametrize("is_closed", [False, True])
def test_standard_error_never_disturbs_the_output(capsys, monkeypatch, is_closed):
    assert opt.main(["a.mlir", "-p", "to-kernels"]) == 0
    expected = capsys.readouterr().out
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None if is_closed else full)
        chatty = ["--remarks", "--timing", "--statistics", "--print-ir-after-all"]
        assert opt.main(["a.mlir", "-p", "to-kernels", *chatty]) == (0 if is_closed else 1)
        assert opt.main(["missing.mlir"]) == run.main(["--nonsense"]) == 1
    assert capsys.readouterr().out == expected


def test_streams_that_do_not_block_are_waited_for():
    (source, feed), (drain, sink) = os.pipe(), os.pipe()
    os.set_blocking(source, False)
    os.set_blocking(sink, False)
    with subprocess.Popen(OPT.split(), stdin=source, stdout=sink) as process, open(drain) as output:
        os.close(source)
        os.close(sink)
        with open(feed, "w") as file:
            file.write(LARGE)
        assert "x" * 200_000 in output.read()
    assert process.returncode == 0


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    Path("a.mlir").write_text(RELU.replace("@main", '@"é"'), "utf-8")
    with open("log", "w", encoding="ascii") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", log)
        assert run.main(["a.mlir", "--target", "cpu"]) == 0
    assert Path("log").read_text().startswith(r"ran @\xe9 on cpu")


@pytest.mark.parametrize("name", ["o", "h", "p=1", "=o", "-cse", "-timing", "--plugin=x", "--help", "-o", "a b"])
def test_the_value_of_an_option_is_taken_as_written(name):
    for words in (["-o", name], ["-output", name], [f"--output={name}"]):
        assert opt.main(["a.mlir", *words]) == 0 and "opf.relu" in Path(name).read_text()
        os.remove(name)


def test_words_that_resemble_short_options(capsys):
    Path("p").write_text(RELU.replace("@main", "@o"))
    assert run.main(["p", "--input", "h=5", "-entry", "o", "--target", "cpu"]) == 0
    assert "tensor<5xf32>" in capsys.readouterr().out
    for words in (["-o"], ["-o", "--", "a.mlir"], ["--output=--"]):
        assert opt.main(words) == 1 and "expected one argument" in capsys.readouterr().err


def test_the_permissions_of_an_output_file_decide():
    script = f"""
import os
os.environ["OPFUSE_CACHE_DIR"] = os.path.abspath("cache")  # with a hit, less would be imported
from opfuse.cli import opt, run
opt.main(["a.mlir", "-o", "/dev/null"]), run.main(["a.mlir", "--target=cpu", "-o", "/dev/null"])  # import it all
if os.getuid() == 0:
    os.setgid({NOBODY}), os.setuid({NOBODY})
print(opt.main(["a.mlir", "-o", "locked"]), run.main(["a.mlir", "--target=cpu", "-o", "locked"]), end=" ")
print(opt.main(["a.mlir", "-o", "closed/open"]))
"""
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private
        (here := Path(name)).chmod(0o777)
        (here / "closed").mkdir()
        for path, text, mode in (("a.mlir", RELU, 0o444), ("locked", "kept", 0o444), ("closed/open", "old", 0o666)):
            (here / path).write_text(text)
            (here / path).chmod(mode)
        (here / "closed").chmod(0o555)
        done = subprocess.run([sys.executable, "-c", script], cwd=here, capture_output=True, text=True)
        assert done.stdout.endswith("1 1 0\n") and done.stderr == "error: cannot write locked: Permission denied\n" * 2
        assert (here / "locked").read_text() == "kept" and "opf.relu" in (here / "closed/open").read_text()


def test_an_output_file_keeps_its_mode_and_owner_and_a_new_one_follows_the_umask():
    Path("old").touch(0o600)
    owner = NOBODY if os.getuid() == 0 else os.getuid()
    os.chown("old", owner, -1)
    before = os.umask(0o002)
    try:
        assert opt.main(["a.mlir", "-o", "old"]) == opt.main(["a.mlir", "-o", "new"]) == 0
    finally:
        os.umask(before)
    assert [os.stat(name).st_mode & 0o777 for name in ("old", "new")] == [0o600, 0o664]
    assert os.stat("old").st_uid == owner


# Each prints a line at the moment to interrupt, and then never goes on.
MOMENTS = {
    "importing": "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'numpy' and stop())",
    "writing": "os.replace = lambda *_: stop()",
    "native code": "os.replace = lambda *_: print(flush=True) or hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
}


@pytest.mark.parametrize("command, moment", [("run", "importing"), *(("opt", moment) for moment in MOMENTS)])
def test_ctrl_c_exits_quietly_and_leaves_no_file(command, moment):
    script = f"""
import hashlib, os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
stop = lambda: print(flush=True) or time.sleep(600)
{MOMENTS[moment]}
from opfuse.cli.{command} import main
sys.exit(main())
"""
    words = [sys.executable, "-B", "-c", script, "a.mlir", "-o", "out"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == (b"", b"") and process.returncode == 130
        finally:
            process.kill()
    assert sorted(os.listdir()) == ["a.mlir", "large.mlir"]


def test_the_package_imports_its_names_on_first_use():
    script = """
import sys, opfuse
assert "xdsl" not in sys.modules and {*opfuse.__all__, "dialects"} <= set(dir(opfuse)) and not hasattr(opfuse, "nope")
assert opfuse.dialects.opf.MatmulOp and opfuse.passes.registry and opfuse.extend.add_rules
from opfuse import *
assert compile is sys.modules["opfuse.program"].compile
"""
    subprocess.run([sys.executable, "-c", script], check=True)
