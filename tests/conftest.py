import gc
import os
import zlib
from collections import defaultdict

import pytest

from tests.plugins import no_plugins_left, plugins  # noqa: F401 (fixtures)
from tests.stand_in import stand_in  # noqa: F401 (a fixture)
from tests.targets import gpu, hidden_adapters, hopper, run, webgpu, wgsl_variants  # noqa: F401 (fixtures)

WEBGPU_CASES_PER_SAMPLE = 150


def pytest_configure(config):
    gc.set_threshold(50_000)  # with torch and JAX loaded, collections would take a tenth of the time
    config.addinivalue_line("markers", "sampled: runs every other case, unless OPFUSE_TEST_EXAMPLES is set")


def pytest_collection_modifyitems(config, items):
    """Keeps a fixed sample of the cases of a `sampled` test, and of each test on WebGPU, which compiles slowly.

    OPFUSE_TEST_EXAMPLES keeps all of the former, and OPFUSE_TEST_WEBGPU=all of the latter.
    """
    on_webgpu, sampled = defaultdict(list), defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        if str(getattr(item, "callspec", None) and item.callspec.params.get("run")).startswith("webgpu"):
            on_webgpu[item.function].append(item)
        elif item.get_closest_marker("sampled") and not any(word in item.name for word in ("cuda", "sm_")):
            sampled[item.function].append(item)
    dropped = set()
    for own in on_webgpu.values() if os.environ.get("OPFUSE_TEST_WEBGPU") != "all" else ():
        dropped.update(own[1 + len(own) // WEBGPU_CASES_PER_SAMPLE :])
    for own in sampled.values() if not os.environ.get("OPFUSE_TEST_EXAMPLES") else ():
        dropped.update(own[1::2])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless one is chosen for them. xdist's workers share this one."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "OPFUSE_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
    )
