"""The Mosaic GPU kernels, interpreted with the race detector, or run if there is a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvlab.kernels_pallas import backend, blocks
from kvlab.kernels_pallas.target import in_mode
from tests.kernels_pallas import decode_oracle, delta_rule_oracle
from tests.kernels_pallas.decode_oracle import make_case, masked, quantized
from tests.kernels_pallas.support import interpreted

pytestmark = [
    interpreted("gpu"),
    pytest.mark.skipif(not backend.has_mosaic(), reason="needs JAX 0.11"),
]


@pytest.fixture(autouse=True)
def _mosaic_without_races(monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    monkeypatch.setattr(backend, "has_triton", lambda: False)  # so that nothing else can pass
    monkeypatch.setattr("tests.kernels_pallas.support.need_triton", lambda: None)
    few_programs = blocks.changed(blocks.gpu_blocks(), {"mosaic_decode": [2, 64, 8]})
    with in_mode(blocks=few_programs):
        yield
    assert jax.default_backend() == "gpu" or not gpu_callbacks.get_races().races_found


@pytest.mark.parametrize(
    ("form", "capacity", "sizes", "bits", "masks"),
    [
        ("gqa", 384, {"groups": 2, "key": 64, "value": 128}, None, 0),
        ("gqa", 256, {"groups": 2, "key": 64, "value": 128}, (8, 4), 2),
        ("mla", 256, {"heads": 18, "key": 64, "value": 128}, None, 0),
        ("lrkv-scaled", 192, {"groups": 3, "key": 64, "value": 70, "rank": 46}, None, 0),
        ("mqa", 203, {"key": 24, "value": 140}, (-4, 4), 1),
        ("mla", 40, {}, (8, 8), 0),
    ],
    ids=["streamed", "quantised", "mla", "shared-and-own-parts", "ragged-int4", "tiny"],
)
def test_decoding(form, capacity, sizes, bits, masks):
    lengths = [capacity, capacity // 2 + 1, 0]
    case = make_case(form, lengths, capacity, dtype=jnp.bfloat16, **sizes)
    case = quantized(*case, *bits) if bits else case
    decode_oracle.check("gpu", *(masked(*case, masks) if masks else case), lengths, 0.01)


def check_delta_rule(inputs, ids=None):
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in "qkv"}
    delta_rule_oracle.check("gpu", inputs, ids, tolerances=delta_rule_oracle.BF16)


def test_the_delta_rule_with_documents_and_heads_of_two_tiles():
    ids = np.repeat([0, 7, 0, 7, 2, 7, 0], [5, 20, 9, 30, 1, 58, 7])[None]
    check_delta_rule(delta_rule_oracle.make_inputs(130, key=128, value=100), ids)


def test_the_delta_rule_with_a_scalar_decay():
    check_delta_rule(delta_rule_oracle.make_inputs(70, per_channel=False, batch=2, heads=1))


@pytest.mark.parametrize("decay", [0, -100])
def test_the_delta_rule_is_exact_at_any_decay(decay):
    inputs = delta_rule_oracle.make_inputs(70, heads=1)
    inputs["g"][..., ::2] = decay
    inputs["g"][:, 66, :, 1] = -np.inf
    check_delta_rule(inputs)
