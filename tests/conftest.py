import os

import pytest

from tests.plugins import no_plugins_left, plugins  # noqa: F401 (fixtures)
from tests.stand_in import stand_in  # noqa: F401 (a fixture)
from tests.targets import gpu, hopper, run  # noqa: F401 (fixtures)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless one is chosen for them. xdist's workers share this one."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "OPFUSE_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
    )
