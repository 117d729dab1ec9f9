"""Checks WGSL with a second validator, and that it translates to Metal's language. `make validators` installs both."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from opfuse.backends.webgpu.limits import AdapterInfo
from opfuse.backends.webgpu.linker import link

FOLDER = Path(__file__).parent


def has_validators():
    return shutil.which("node") is not None and (FOLDER / "node_modules").exists()


def faults_in(modules):
    ran = subprocess.run(["node", FOLDER / "check.mjs"], input=json.dumps(modules), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def _described(variant):
    """Dawn has no 64-bit types, and Metal has no f64."""
    code = link(variant)
    types = set(re.findall(r"\b[iuf]64\b", re.sub("//.*", "", code)))
    fits = variant.threads <= AdapterInfo.threads and variant.shared_bytes <= AdapterInfo.shared_bytes
    fits &= code.count("var<storage") <= AdapterInfo.bindings
    return {"code": code, "dawn": not types, "metal": "f64" not in types, "hasDefaultLimits": fits}


def assert_valid(variants):
    variants = list(dict.fromkeys(variants))
    found = zip(variants, faults_in([_described(each) for each in variants]), strict=True)
    report = [f"{variant.name} ({variant.instance}): {fault}" for variant, faults in found for fault in faults]
    assert not report, "\n".join(report[:5])
