import atexit
import gc
import importlib.metadata
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["KVLAB_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name
atexit.register(_cache.cleanup)

# Most of the suite's time goes to compiling, which these flags more than halve on a CPU.
# XLA aborts at a flag that it does not know, so two of them depend on the version.
_JAX = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("jax"))[:3]))
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if _JAX < (0, 11):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
if _JAX <= (0, 12, 2):
    _FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
if os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
else:
    os.environ.setdefault("XLA_FLAGS", _FLAGS)
    # Workers and subprocesses inherit the first process's folder, and share its compiled programs.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/programs")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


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
