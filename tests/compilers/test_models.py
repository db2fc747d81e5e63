"""Whole models, by the compilers' own account of their memory."""

import re

import jax
import jax.numpy as jnp
import pytest

import kvlab
from benchmarks.kernels.compiling import compile_for
from kvlab.data.corpus import Batch
from kvlab.inference.step import step
from kvlab.model.building import abstract_model
from kvlab.train.tasks.language_model import next_token_loss
from tests.compilers.targets import every_tpu, isolated

BATCH, CAPACITY = 8, 2048
MLA, STATE = 128 + 64, 6 * 128 * 128 * 4 + 3 * 3 * 768 * 2
# Values per token and softmax layer, such layers, and bytes of state per sequence.
FORMULAS = {
    "mha": (2 * 6 * 128, 12, 0),
    "mqa": (2 * 128, 12, 0),
    "gqa": (2 * 3 * 128, 12, 0),
    "mla": (MLA, 12, 0),
    "lrkv": (2 * (128 + 6 * 46), 12, 0),
    "gdn": (0, 0, 12 * STATE),
    "kda": (0, 0, 12 * STATE),
    "gdn-h": (MLA, 3, 9 * STATE),
    "kimi-linear": (MLA, 3, 9 * STATE),
}


def cache_sizes(target):
    for variant, (values, layers, state) in FORMULAS.items():
        model = abstract_model(kvlab.preset("lrkv-128m", attention=variant, dtype="bfloat16"))
        cache = jax.eval_shape(lambda model: model.init_cache(BATCH, CAPACITY), model)
        token = jax.ShapeDtypeStruct((BATCH, 1), jnp.int32)
        memory = compile_for(target, step, model, cache, token, donate=1).memory_analysis()
        # Exactly the donated cache is aliased, in the compiler's own padded layout.
        ratio = memory.alias_size_in_bytes / (BATCH * (2 * values * layers * CAPACITY + state))
        print(f"{variant}: {ratio:.3f} of its formula, {memory.temp_size_in_bytes:,} temporary")
        assert 1 <= ratio <= 1.15, variant


def long_training_step(target):
    time = 32768
    config = kvlab.preset("lrkv-128m", attention="mla", context=time, dtype="bfloat16")
    ids = jax.ShapeDtypeStruct((1, time), jnp.int32)
    batch = Batch(ids, ids, ids, jax.ShapeDtypeStruct((1, time), bool))
    gradient = jax.grad(lambda model, batch: next_token_loss(model, batch, remat=True)[0])
    compiled = compile_for(target, gradient, abstract_model(config), batch)
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"{temporary:,} temporary bytes")
    assert temporary < time * time * 4  # one head's float32 logits, and less than all else
    assert not re.search(rf"\b{time},{time}\b", compiled.as_text())


@pytest.mark.parametrize("target", every_tpu[:1])
def test_each_cache_is_the_size_of_its_formula(target):
    isolated(cache_sizes, target)


@pytest.mark.parametrize("target", every_tpu[:1])
def test_a_packed_32k_training_step_holds_no_time_by_time_matrix(target):
    isolated(long_training_step, target)
