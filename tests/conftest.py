import os
import zlib
from collections import defaultdict

import pytest

from tests.plugins import no_plugins_left, plugins  # noqa: F401 (fixtures)
from tests.stand_in import stand_in  # noqa: F401 (a fixture)
from tests.targets import gpu, hidden_adapters, hopper, run, webgpu, wgsl_variants  # noqa: F401 (fixtures)

WEBGPU_CASES_PER_SAMPLE = 150


def pytest_collection_modifyitems(config, items):
    """Keeps a fixed sample of each test's cases on WebGPU, where a software driver compiles slowly.

    OPFUSE_TEST_WEBGPU=all keeps them all.
    """
    if os.environ.get("OPFUSE_TEST_WEBGPU") == "all":
        return
    cases = defaultdict(list)
    for item in items:
        if str(getattr(item, "callspec", None) and item.callspec.params.get("run")).startswith("webgpu"):
            cases[item.function].append(item)
    dropped = set()
    for own in cases.values():
        own.sort(key=lambda item: zlib.crc32(item.name.encode()))
        dropped.update(own[1 + len(own) // WEBGPU_CASES_PER_SAMPLE :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless one is chosen for them. xdist's workers share this one."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "OPFUSE_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
    )
