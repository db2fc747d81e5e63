import atexit
import gc
import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["KVLAB_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name
atexit.register(_cache.cleanup)

# Most of the suite's time goes to compiling, which these flags halve on a CPU.
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jax").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
if not os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
    os.environ.setdefault("XLA_FLAGS", _FLAGS)


@pytest.fixture(autouse=True)
def _bounded_compiled_programs():
    """Each maps memory of its own, and past 65,530 maps Linux makes the compiler crash."""
    started = time.monotonic()
    yield
    if time.monotonic() - started < 0.2:  # it compiled next to nothing, and counting is not free
        return
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


def pytest_collection_modifyitems(items):
    """Starts the tests that take minutes first, so that no worker ends long after the others."""
    items.sort(key=lambda item: not item.get_closest_marker("pods"))
