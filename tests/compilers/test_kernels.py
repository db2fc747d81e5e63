"""Every Pallas kernel, at the papers' shapes, through the real compilers.

Without libtpu, the TPU kernels are still lowered to Mosaic, which catches unsupported operations
and block shapes but not a lack of VMEM.
"""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks.kernels.compiling import GPUS, compile_for
from kvlab.kernels_pallas import (
    DotScores,
    Quantized,
    RebuiltScores,
    causal_attention,
    decode_attention,
    gated_delta_rule,
    grouped_matmul,
)
from kvlab.kernels_pallas.decode.scores import Spans
from tests.compilers.targets import isolated, lower_for

LOWERED = {"lowered-v5e": "v5e", "lowered-v6e": "v6e", "lowered-H100": "H100"}
SMALLEST_CARD = "L4"  # which compiles only the cases that need the most shared memory


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def compile_kernels(target, at_least, function, *arguments):
    """Also checks that the device's own kernels were chosen, and not the XLA path."""
    if target in LOWERED:
        text = lower_for(LOWERED[target], function, *arguments).as_text()
        assert len(re.findall(r"@(tpu_custom_call|\S*triton)", text)) >= at_least
        return text
    text = compile_for(target, function, *arguments).as_text()
    assert len(re.findall(r'custom_call_target="\S*(tpu_custom_call|triton)', text)) >= at_least
    return text


def with_gradients(function):
    def run(*inputs):
        outputs, pull_back = jax.vjp(lambda *floats: function(*floats, inputs[-1]), *inputs[:-1])
        return outputs, pull_back(outputs)

    return run


def delta_rule(target, per_channel, dtype):
    """Kimi Linear and Qwen3-Next have 32 heads of 128."""

    def rule(q, k, v, g, beta, state, ids):
        return gated_delta_rule(q, k, v, g, beta, initial_state=state, segment_ids=ids)

    def inputs(time):
        x, scalar = array(2, time, 32, 128, dtype=dtype), array(2, time, 32, dtype="float32")
        g = array(*x.shape, dtype="float32") if per_channel else scalar
        state = array(2, 32, 128, 128, dtype="float32")
        return x, x, x, g, scalar, state, array(2, time, dtype="int32")

    compile_kernels(target, 1, rule, *inputs(1))
    compile_kernels(target, 5 if target in GPUS else 2, with_gradients(rule), *inputs(4096))
    if target == "H100" and per_channel:  # the kernels read tokens where they lie
        text = compile_kernels(target, 3, rule, *inputs(4096))
        assert not re.search(r"= \w+\[[\d,]*,128\]\S* transpose\(", text)


def decode_cases(dtype):
    """DeepSeek-V3's MLA, LRKV with QK-norm and GQA, and then narrower and quantised caches."""

    def query(heads, width):
        return array(8, heads, width, dtype=dtype)

    def cached(groups, width):
        return array(8, groups, width, 8192, dtype=dtype)

    def coded(groups, width, bits):
        return jax.eval_shape(lambda x: Quantized.of(x, bits), cached(groups, width))

    def rebuilt(*parts):
        positions, column = array(8, 1, 1, 8192, dtype="int32"), array(1, 128, 1, dtype="float32")
        q, up = query(32, 128), array(32, 128, 54, dtype=dtype)
        return RebuiltScores(q, q, *parts, positions, up, column, column), parts

    lrkv = cached(1, 128), cached(6, 46)
    mask = array(8, 8, 1, 8192, dtype="bool")
    return [
        (DotScores((query(128, 512), query(128, 64)), (cached(1, 512), cached(1, 64))), None),
        rebuilt(cached(1, 128), cached(32, 54)),
        (DotScores((query(32, 128),), (cached(8, 128),)), (cached(8, 128),)),
        (DotScores((query(6, 128), query(6, 46)), lrkv, cached(6, 1)), lrkv),
        (DotScores((query(32, 128),), (coded(8, 128, 8),), mask=mask), (coded(8, 128, 4),)),
        rebuilt(coded(1, 128, 8), coded(32, 54, 4)),
    ]


def decode(target, dtype):
    attend = functools.partial(decode_attention, return_mass=True)
    for scores, values in decode_cases(dtype)[: 3 if target == SMALLEST_CARD else None]:
        print(scores, flush=True)  # names the case, should the compiler abort
        is_wide = "H100" in target and isinstance(scores, RebuiltScores)
        may_not_fit = is_wide and dtype == "float32"  # and then XLA takes it
        compile_kernels(target, 1 - may_not_fit, attend, scores, values, array(8, dtype="int32"))


def pooled_decode(target, dtype):
    """Llama 3's heads, in a pool for all its layers. No part of the program may copy that."""

    def attend(scores, values, lengths, spans):
        return decode_attention(scores, values, lengths, spans=spans, return_mass=True)

    def coded(bits):
        return jax.eval_shape(lambda x: Quantized.symmetric(x, bits), array(8, 1, 128, 1 << 19))

    mask = array(8, 8, 1, 4096, dtype="bool")
    scores = DotScores((array(8, 32, 128, dtype=dtype),), (coded(4),), mask=mask)
    spans = Spans(array(8, dtype="int32"), 4096, 16)
    text = compile_kernels(
        target, 1, attend, scores, (coded(3),), array(8, 8, dtype="int32"), spans
    )
    assert not re.search(r"= \w+\[[\d,]*524288\]\S* (?!parameter|bitcast)", text)


def grouped(target, dtype):
    """Kimi Linear's experts, for a training row and for one token, and then odd sizes."""
    weights, sizes = array(256, 2304, 1024, dtype=dtype), array(256, dtype="int32")
    gradient = with_gradients(grouped_matmul)
    text = compile_kernels(target, 3, gradient, array(8 * 4096, 2304, dtype=dtype), weights, sizes)
    assert "[256,32768," not in text  # every row by every group
    if target != SMALLEST_CARD:
        compile_kernels(target, 1, grouped_matmul, array(8, 2304, dtype=dtype), weights, sizes)
        odd = array(5, 200, dtype=dtype), array(4, 200, 700, dtype=dtype), array(4, dtype="int32")
        compile_kernels(target, 3, gradient, *odd)


def causal(target, dtype):
    """cuDNN cannot be compiled for without its library, and is not chosen after a past."""

    def attend(q, k, v, ids):
        return causal_attention(q, k, v, segment_ids=ids)

    def as_gpt_oss(q, k, v, sinks, ids):
        return causal_attention(q, k, v, segment_ids=ids, window=128, sink_logits=sinks)

    ids = array(1, 2048, dtype="int32")
    for heads, groups, key in ((6, 1, 128), (6, 6, 174)):
        q, k = array(1, 2047, heads, key, dtype=dtype), array(1, 2048, groups, key, dtype=dtype)
        v = array(1, 2048, groups, 128, dtype=dtype)
        compile_kernels(target, 3, with_gradients(attend), q, k, v, ids)
    if target != SMALLEST_CARD:
        q, k = array(1, 2048, 64, 64, dtype=dtype), array(1, 2048, 8, 64, dtype=dtype)
        sinks = array(64, dtype="float32")
        compile_kernels(target, 3, with_gradients(as_gpt_oss), q, k, k, sinks, ids)


def every_kernel(target, dtype):
    for per_channel in (True,) if target == SMALLEST_CARD else (True, False):
        delta_rule(target, per_channel, dtype)
    for operation in (decode, pooled_decode, grouped, causal):
        operation(target, dtype)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("target", "dtype"), [("v5e", "bfloat16"), ("v6e", "float32"), ("H100", "float32")]
)
def test_every_kernel_lowers(target, dtype):
    every_kernel(f"lowered-{target}", dtype)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        pytest.param("v5e", "bfloat16", marks=pytest.mark.tpu_compiler),
        pytest.param("v5e", "float32", marks=pytest.mark.tpu_compiler),
        pytest.param("v6e", "bfloat16", marks=pytest.mark.tpu_compiler),
        pytest.param("H100", "bfloat16", marks=pytest.mark.gpu_compiler),
        pytest.param(SMALLEST_CARD, "bfloat16", marks=pytest.mark.gpu_compiler),
    ],
)
def test_every_kernel_compiles(target, dtype):
    isolated(every_kernel, target, dtype)
