import json
import sys

import jax
import jax.numpy as jnp
import pytest

from kvlab.errors import KvlabError
from kvlab.kernels_pallas import (
    DotScores,
    backend,
    blocks,
    causal_attention,
    decode_attention,
    gated_delta_rule,
    grouped_matmul,
    interpret,
)
from kvlab.kernels_pallas.causal.api import OPERATION as CAUSAL
from kvlab.kernels_pallas.delta_rule.api import OPERATION as DELTA_RULE
from kvlab.kernels_pallas.target import default_dtype
from tests.compilers.targets import kernel_names, lower_for, tracing_for
from tests.kernels_pallas.delta_rule_oracle import make_inputs
from tests.kernels_pallas.support import need_triton

QKV = [jax.ShapeDtypeStruct((1, 64, 2, 64), jnp.bfloat16)] * 3
only_on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU alone")


@pytest.fixture(autouse=True)
def _nothing_warned_of_yet():
    backend._reported.clear()


@pytest.fixture
def _without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)


@pytest.mark.parametrize(
    ("target", "mesh", "name", "reason"),
    [
        ("v5e", None, "pallas", None),
        ("H100", None, "triton", None),
        ("v5e", {"data": 4}, "xla", "inside a jax.shard_map over the mesh axis 'data'"),
        ("T4", None, "xla", "Ampere card or newer, not a NVIDIA T4"),
    ],
)
def test_the_device_picks_the_back_end_and_a_fall_warns_once(target, mesh, name, reason, caplog):
    if name == "triton":
        need_triton()
    with tracing_for(target, mesh):
        assert [DELTA_RULE.choose(None, *QKV).backend for _ in range(2)] == [name] * 2
    assert [reason in x for x in caplog.messages] == [True] * bool(reason)


@only_on_a_cpu
def test_a_cpu_takes_xla_without_a_warning(caplog):
    assert DELTA_RULE.choose(None).implementation == "xla"
    assert not caplog.records


@pytest.mark.usefixtures("_without_triton")
def test_a_jax_without_triton_keeps_cudnn(caplog):
    def attend(implementation, q, k, v, ids=None):
        return causal_attention(q, k, v, segment_ids=ids, implementation=implementation)

    ids = jax.ShapeDtypeStruct((1, 64), jnp.int32)
    assert kernel_names(lower_for("H100", lambda *x: attend("gpu", *x), *QKV)) == {"fmhaSoftmax"}
    assert not caplog.records
    packed = lower_for("H100", lambda *x: attend(None, *x), *QKV, ids)
    assert kernel_names(packed) == {"fmhaSoftmax"}
    assert "packed row, and this JAX has no Triton" in caplog.text
    with pytest.raises(ValueError, match="packed row"):
        lower_for("H100", lambda *x: attend("gpu", *x), *QKV, ids)


@pytest.mark.usefixtures("_without_triton")
@pytest.mark.parametrize(
    ("target", "dtype"), [("H100", "bfloat16"), ("H100", "float32"), ("A100", "bfloat16")]
)
def test_a_jax_without_triton_takes_mosaic_where_it_applies(target, dtype):
    applies = backend.has_mosaic() and (target, dtype) == ("H100", "bfloat16")
    with tracing_for(target):
        choice = DELTA_RULE.choose(None, *[jax.ShapeDtypeStruct((1, 64, 2, 64), dtype)] * 3)
    assert choice.backend == ("mosaic" if applies else "xla")


def test_a_measured_file_sets_the_blocks_and_the_back_end_of_its_own_device(tmp_path, monkeypatch):
    def use(name, **changes):
        stored = {
            "format_version": 1,
            "machine": {"device": "NVIDIA H100"},
            "rows": {"blocks": changes},
        }
        (tmp_path / name).write_text(json.dumps(stored))
        monkeypatch.setenv("KVLAB_BLOCKS", str(tmp_path / name))

    use("good.json", causal=[8, 2], delta_chunk=32, mosaic_first=["gated_delta_rule"])
    with tracing_for("H100"):
        found = blocks.gpu_blocks()
        assert (found.causal.warps, found.delta_chunk, found.grouped) == (
            8,
            32,
            blocks.H100.grouped,
        )
        assert (DELTA_RULE.choose(None, *QKV).backend == "mosaic") == backend.has_mosaic()
    with tracing_for("A100"), pytest.raises(ValueError, match="H100, not a NVIDIA A100"):
        blocks.gpu_blocks()
    for number, changes in enumerate([{"misspelt": 1}, {"causal": [8]}, {"delta_chunk": 0}]):
        use(f"{number}.json", **changes)
        with tracing_for("H100"), pytest.raises(ValueError, match="has no block sizes"):
            blocks.gpu_blocks()


@pytest.mark.parametrize(
    ("capability", "table", "dtype"),
    [
        ("7.5", "L4", "float32"),
        ("8.0", "A100", "bfloat16"),
        ("8.6", "L4", "bfloat16"),
        ("9.0", "H100", "bfloat16"),
        ("10.0", "B200", "bfloat16"),
        ("12.0", "L4", "bfloat16"),
    ],
)
def test_a_card_is_known_by_its_compute_capability(capability, table, dtype, monkeypatch):
    class Card:
        device_kind, compute_capability = "NVIDIA unheard-of", capability

    monkeypatch.setattr(jax, "local_devices", lambda: [Card])
    with tracing_for("unheard-of"):
        assert (blocks.gpu_blocks(), default_dtype()) == (getattr(blocks, table), dtype)


def test_an_h200_gets_the_h100s_blocks():
    with tracing_for("H200"):
        assert blocks.gpu_blocks() == blocks.H100 != blocks.L4


@only_on_a_cpu
@pytest.mark.parametrize(
    ("name", "message"), [("tpu", "cannot run: the device is a cpu"), ("cuda", "Unknown")]
)
def test_a_named_implementation_never_falls_back(name, message):
    with pytest.raises(ValueError, match=message):
        DELTA_RULE.choose(name)


def test_a_cache_too_wide_for_the_card_raises_if_named_and_else_warns(caplog):
    need_triton()
    query, latent = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((1, 4, 4096), (1, 1, 4096, 64)))
    inputs = DotScores((query,), (latent,)), None, jax.ShapeDtypeStruct((1,), jnp.int32)
    with pytest.raises(ValueError, match="too wide for this card's shared memory"):
        lower_for("L4", lambda *x: decode_attention(*x, implementation="gpu"), *inputs)
    assert not kernel_names(lower_for("L4", decode_attention, *inputs))
    assert "decode_attention falls back from its kernel to XLA" in caplog.text


def test_one_variable_forces_xla_but_not_over_a_named_implementation(monkeypatch, caplog):
    monkeypatch.setenv("KVLAB_KERNELS", "xla")
    with tracing_for("v5e"):
        assert CAUSAL.choose(None, *QKV, False).implementation == "xla"
        assert CAUSAL.choose("tpu", *QKV, False).backend == "splash"
    assert not caplog.records
    monkeypatch.setenv("KVLAB_KERNELS", "off")
    with pytest.raises(ValueError, match="must be auto, xla"):
        DELTA_RULE.choose(None)


@only_on_a_cpu
def test_the_interpreter_is_not_hidden_by_jits_cache():
    run = jax.jit(lambda inputs: gated_delta_rule(**inputs))
    assert "pallas_call" not in str(run.trace(make_inputs(4)).jaxpr)
    with interpret("tpu"):
        assert "pallas_call" in str(run.trace(make_inputs(4)).jaxpr)


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [
        (causal_attention, [[1.0]] * 3),
        (gated_delta_rule, [None] * 5),
        (grouped_matmul, [*QKV[:2], [1, 2]]),
        (decode_attention, ["scores", None, QKV[0]]),
        (decode_attention, [DotScores(QKV[:1], QKV[:1]), None, 3]),
    ],
)
def test_an_argument_of_another_type_is_refused(operation, arguments):
    with pytest.raises(KvlabError, match=r"takes JAX or NumPy arrays|Give DotScores"):
        operation(*arguments)
