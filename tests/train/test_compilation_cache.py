"""JAX's compilation cache is on by default, and every host writes it where it can lock it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from jax._src import compilation_cache, compiler, distributed

from kvlab.model.building import enable_compilation_cache
from kvlab.parallel.compilation_cache import write_on_every_host

SCRIPT = """
import jax, kvlab

jax.jit(lambda x: x + 1)(1)
assert jax.config.jax_compilation_cache_dir is None
kvlab.build(kvlab.preset("tiny", num_layers=1, match_params=False))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 2)(1)
"""


@pytest.mark.slow
def test_a_script_that_has_already_compiled_gets_the_cache(tmp_path):
    environment = {k: x for k, x in os.environ.items() if "_CACHE" not in k}
    environment["KVLAB_CACHE"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
    assert list(tmp_path.glob("jax/jit__lambda*-cache"))


def test_a_users_own_cache_is_left_as_it_is(monkeypatch):
    changes, values = [], {"jax_compilation_cache_dir": "mine"}
    settings = SimpleNamespace(values=values, update=lambda *x: changes.append(x))
    monkeypatch.setattr(jax, "config", settings)
    enable_compilation_cache()
    assert not changes


@pytest.mark.parametrize(
    ("process", "is_bucket", "writes"), [(1, False, 1), (1, True, 0), (0, True, 1)]
)
def test_which_process_writes(tmp_path, monkeypatch, process, is_bucket, writes):
    written, original = [], compiler._cache_write
    folder = "gs://bucket/jax" if is_bucket else str(tmp_path)
    settings = SimpleNamespace(values={"jax_compilation_cache_dir": folder})
    monkeypatch.setattr(jax, "config", settings)
    monkeypatch.setattr(distributed.global_state, "process_id", process)
    monkeypatch.setattr(compilation_cache, "put_executable_and_time", lambda *x: written.append(x))
    monkeypatch.setattr(compiler, "_cache_write", original)  # restored afterwards
    write_on_every_host.__wrapped__()
    compiler._cache_write("key", 1e3, *[None] * (original.__code__.co_argcount - 2))
    assert len(written) == writes
