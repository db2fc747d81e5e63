"""A process other than the first writes JAX's compilation cache, wherever it can lock it."""

from types import SimpleNamespace

import jax
import pytest
from jax._src import compilation_cache, compiler, distributed

from kvlab.parallel.compilation_cache import write_on_every_host


@pytest.mark.parametrize(
    ("process", "is_bucket", "writes"), [(1, False, 1), (1, True, 0), (0, True, 1)]
)
def test_which_process_writes(tmp_path, monkeypatch, process, is_bucket, writes):
    written, original = [], compiler._cache_write
    folder = "gs://bucket/jax" if is_bucket else str(tmp_path)
    config = SimpleNamespace(values={"jax_compilation_cache_dir": folder})
    monkeypatch.setattr(jax, "config", config)
    monkeypatch.setattr(distributed.global_state, "process_id", process)
    monkeypatch.setattr(compilation_cache, "put_executable_and_time", lambda *x: written.append(x))
    monkeypatch.setattr(compiler, "_cache_write", original)  # restored afterwards
    write_on_every_host.__wrapped__()
    compiler._cache_write("key", 1e3, *[None] * (original.__code__.co_argcount - 2))
    assert len(written) == writes
