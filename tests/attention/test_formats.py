"""Cache formats from a user's file, and the manual's two examples from end to end."""

# ruff: noqa: F811  (fixtures are imported)

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.attention import Format, register_format
from kvlab.configs.cache_dtypes import FORMATS, cache_dtype_identity
from kvlab.errors import KvlabError
from tests.attention import test_quantised_cache as stored
from tests.attention import test_windows as windows
from tests.cli.support import run_json
from tests.manual import example, int2, merging  # noqa: F401
from tests.support import TEXT, random_model, small_config, trainable_config

SHAPE = {"attention": "gqa", "num_heads": 4, "gqa.num_kv_heads": 2, "context": 64}
MODEL = random_model(trainable_config(**SHAPE))


class ByRole(Format):
    """Keys in float16, and values as signs. It decodes an empty slot as NaN."""

    keeps_exact_tokens = True
    width_multiple = 8

    def encode(self, x):
        if self.role != "value":
            return x.astype(jnp.float16)
        return jnp.packbits(x > 0), 1 / jnp.abs(x[: self.width]).mean()

    def decode(self, stored):
        if self.role != "value":
            return stored
        return (2.0 * jnp.unpackbits(stored[0]) - 1) * stored[1] / stored[1] ** 2


@pytest.fixture
def by_role(monkeypatch):
    monkeypatch.setitem(FORMATS, "by-role", ByRole)


@pytest.mark.slow
@pytest.mark.usefixtures("by_role")
def test_a_format_by_role_stores_what_numpy_computes_and_attends_to_it():
    layer, x = stored.layer_of("lrkv-factored"), stored.inputs(50)
    found = stored.run(layer, stored.empty(layer, "by-role"), x, [1, 24, 24, 1])
    stored.assert_attends_to_what_it_holds(layer, found)
    exact = jax.device_get(layer.compress(x, np.tile(np.arange(50), (2, 1))))
    for name, held in jax.jit(lambda y: y.read()[0])(found[1]).items():
        wanted = exact[name].copy()
        if name.startswith("value"):  # all but the first 4 tokens and the latest 32
            older = wanted[:, 4:18]
            older[...] = np.sign(older) * np.abs(older).mean(axis=3, keepdims=True)
        np.testing.assert_allclose(held[:, :50], wanted, rtol=0.01, atol=0.01, err_msg=name)


@pytest.mark.slow
@pytest.mark.usefixtures("int2")
def test_a_ring_holds_the_latest_tokens_with_the_error_of_two_bits():
    layer, x, lengths = (
        windows.layer_of("gqa", windows.WINDOW),
        stored.inputs(22),
        np.array([22, 5]),
    )
    plain = layer.init_cache(2, 60)
    (_, exact), (out, cache) = (
        windows.in_pieces(layer, empty, x, [1, 10, 10, 1], lengths)
        for empty in (plain, layer.quantized(plain, "int2", False))
    )
    found, wanted = (y.read()[0]["value"][0] for y in (cache, exact))
    assert np.isfinite(out).all()
    # Four levels at their best leave 0.1175 of a normal variable's variance (Max, 1960).
    assert np.sum((found - wanted) ** 2) / np.sum(wanted**2) == pytest.approx(0.1175, abs=0.04)


@pytest.mark.usefixtures("int2", "by_role")
@pytest.mark.parametrize(
    ("attention", "cache_dtype", "size"),
    [
        ("gqa", "int2", 2 * 2 * (4 + 2)),
        ("mla", "int2", (5 + 2) + 8 * 2),
        ("lrkv", "int2", 2 * (4 + 2) + 6 * (1 + 2) + 6 * (2 + 2)),  # a rank of 5 is widened to 8
        ("gqa", "by-role", 2 * (16 * 2 + 2 + 4)),
    ],
)
def test_bytes_are_those_of_the_stored_arrays(attention, cache_dtype, size):
    config = small_config(attention=[attention, "gdn"])
    assert kvlab.model_size(config, cache_dtype=cache_dtype).cache_bytes_per_token == size


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "no `encode` method"),
        ({"encode": lambda _, x: x}, "no `decode` method"),
        ({"encode": lambda _, x: None}, "returned nothing"),
        ({"encode": lambda _, x: x.reshape(-1, 3)}, "16 channels: cannot reshape"),
        ({"encode": lambda _, x: x.astype(jnp.int4)}, "pack into uint8"),
        ({"encode": lambda _, x: x, "decode": lambda _, x: x[1:]}, r"\(15,\), not \(16,\)"),
        ({"encode": lambda _, x: x, "decode": lambda _, x: x[::-1]}, "bears no likeness"),
        ({"encode": lambda _, x: x, "decode": lambda _, x: jnp.sqrt(x)}, "is NaN"),
    ],
)
def test_a_faulty_format_is_refused(members, message, monkeypatch, request):
    monkeypatch.setitem(FORMATS, name := request.node.name, type("Faulty", (Format,), members))
    with pytest.raises(KvlabError, match=f"Faulty cannot store a key.*{message}"):
        kvlab.model_size(small_config(attention="gqa"), cache_dtype=name)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("int8", ByRole, "already a cache format"),
        ("a+b", ByRole, "letters"),
        ("a", int, "subclass"),
    ],
)
def test_a_wrong_registration_is_refused(name, kind, message):
    with pytest.raises(KvlabError, match=message):
        register_format(name)(kind)


@pytest.mark.usefixtures("int2")
def test_saved_results_are_named_by_the_formats_source():
    path, before = Path(sys.modules["manual_int2"].__file__), cache_dtype_identity("int2")
    path.write_text(path.read_text().replace("1.510", "1.5"))
    assert len({"int2", before, cache_dtype_identity("int2")}) == 3
    assert [*map(cache_dtype_identity, ("int4", None))] == ["int4", None]


@pytest.mark.slow
@pytest.mark.usefixtures("int2")
def test_the_manuals_examples_run_with_bytes_counted_by_hand(merging, tmp_path, capsys):
    (data := tmp_path / "text.txt").write_text(TEXT)
    # In each of two heads, a key and a value of 8 channels and a scale, and then the slot's token,
    # position, mass and bias. A row has three counters and two flags.
    slot, fixed = 2 * (2 * (8 // 4 + 2) + 4 * 4) + 4, 3 * 4 + 2
    options = {"policy": merging(budget=20), "cache_dtype": "int2"}
    result = kvlab.generate(MODEL, TEXT[:30], max_new_tokens=4, return_cache=True, **options)
    assert result.cache_bytes == result.cache.nbytes == 20 * slot + fixed
    assert result.cache.layers[0].bias.max() > 0.6

    sizes = {"context": 64, "max_tokens": 128, "progress": False}
    scored = kvlab.perplexity(MODEL, data, **options, **sizes)
    assert (scored.cache_bytes, scored.cache_bytes_per_token) == (20 * slot + fixed, 2 * 2 * 4)

    kvlab.save(MODEL, tmp_path / "model")
    command = ("frontier", "--model", tmp_path / "model", "--data", data, "--out", tmp_path / "out")
    command += ("--methods", "int2,merging+int2", "--ratios", 4, "--max-tokens", 128, "--no-speed")
    alone, merged = run_json(capsys, *command)["points"]
    assert alone["cache_bytes"] == 63 * (2 * 2 * 4 + 4) + 2 * 4
    assert (merged["budget"], merged["cache_bytes"]) == (20, 20 * slot + fixed)
    assert merged["perplexity"] == pytest.approx(scored.perplexity, rel=1e-4)
    assert 0 < alone["kl"] < merged["kl"]


@pytest.mark.pods
@pytest.mark.usefixtures("int2")
def test_the_manuals_examples_are_plugins_on_more_devices_than_kv_heads(merging, tmp_path):
    plugin = example("retention.md", "merging") + example("quantisation.md", "int2")
    (tmp_path / "mine.py").write_text(plugin)
    kvlab.save(MODEL, tmp_path / "model")
    command = [sys.executable, "-m", "kvlab", "generate", "--model", tmp_path / "model", "--json"]
    command += ["--cache-dtype", "int2", "--policy", "merging", "--plugin", tmp_path / "mine.py"]
    command += ["--budget", "20", "--prompt", TEXT[:30], "--max-new-tokens", "4", "--logprobs"]
    devices = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    printed = subprocess.check_output([*command, "--mesh", "tensor=4"], env=devices)
    (found,) = json.loads(printed)["outputs"]
    options = {"policy": merging(budget=20), "cache_dtype": "int2", "logprobs": True}
    (wanted,) = kvlab.generate(MODEL, TEXT[:30], max_new_tokens=4, **options).outputs
    np.testing.assert_allclose(found["logprobs"], wanted.logprobs, atol=1e-4)
