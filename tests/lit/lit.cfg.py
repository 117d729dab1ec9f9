import os
import sys
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit provides it
config.name = "opfuse"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = os.environ.get("OPFUSE_LIT_OUTPUT") or tempfile.mkdtemp(prefix="opfuse-lit-")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["OPFUSE_CACHE_DIR"] = os.environ.get("OPFUSE_CACHE_DIR", config.test_exec_root)
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
