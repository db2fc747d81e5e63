import importlib
import sys

import pytest

import kvlab
from benchmarks.common import timing
from tests.support import TEXT, random_model, trainable_config


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a benchmark in this process and in `tmp_path`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "PROBE_VALUES", 1 << 16)
    monkeypatch.setattr(timing, "PROBE_SIDES", dict.fromkeys(timing.PROBE_SIDES, 64))
    # Some benchmarks set this for their workers. It is restored after the test.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(module, flags="", *paths):
        monkeypatch.setattr(sys, "argv", [module, *map(str, paths), *flags.split()])
        capsys.readouterr()
        importlib.import_module(f"benchmarks.{module}").main()
        return capsys.readouterr().out

    return run


def exported(folder, **settings):
    shared = {"vocab_size": 257, "context": 512, "mlp": "swiglu", "dtype": "float32"}
    shared |= {"attention": "gqa", "num_heads": 4, "gqa.num_kv_heads": 2, "head_dim": 16}
    return kvlab.export(random_model(trainable_config(**shared | settings)), folder).out


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A Hugging Face folder of a one-layer Llama with two KV heads and a byte tokenizer."""
    return exported(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    moe = {"num_experts": 12, "top_k": 2, "width": 16}
    return exported(tmp_path_factory.mktemp("mixtral"), num_layers=2, moe=moe)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path
