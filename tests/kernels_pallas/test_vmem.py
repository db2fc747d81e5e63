"""The TPU kernels' VMEM, counted from their traced programs and not from kvlab's formulas."""

import dataclasses
import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import pytest

from benchmarks.kernels import cases
from benchmarks.kernels.tpu_counts import equations
from kvlab import kernels_pallas as kernels
from kvlab.kernels_pallas import blocks
from kvlab.kernels_pallas.blocks import on_chip_advice
from kvlab.kernels_pallas.checks import with_gradients
from kvlab.kernels_pallas.target import in_mode
from tests.compilers.targets import tracing_for

LIMITS = {"v5e": 16 << 20, "v6e": 32 << 20}


def padded_bytes(aval):
    *leading, rows, columns = (1, 1, *aval.shape)
    itemsize = 1 if aval.dtype == bool else aval.dtype.itemsize
    tiles = math.prod(leading) * math.ceil(rows * itemsize / 32) * math.ceil(columns / 128)
    return 4096 * tiles if aval.shape else 0


def live_bytes(program):
    """The most that its values hold at once, if none is fused away or kept in registers."""

    def own(variables):
        return {x for x in variables if isinstance(x, jax.extend.core.Var)}

    live, most = own(program.outvars), 0
    for equation in reversed(program.eqns):
        nested = map(live_bytes, jax.extend.core.jaxprs_in_params(equation.params))
        live |= own(equation.invars)
        held = (live | own(equation.outvars)) - {*program.invars, *program.constvars}
        values = sum(padded_bytes(x.aval) for x in held if not hasattr(x.aval, "inner_aval"))
        most = max(most, values + max(nested, default=0))
        live -= own(equation.outvars)
    return most


def vmem_of_kernels(target, function, inputs):
    """Returns each kernel's bytes: two of each block, its scratch, and its live values."""
    with tracing_for(target):
        program = jax.make_jaxpr(function)(*inputs)
    found = []
    for call in (x for x in equations(program.jaxpr) if x.primitive.name == "pallas_call"):
        body, grid = call.params["jaxpr"], call.params["grid_mapping"]
        buffers = [2 * padded_bytes(x.aval) for x in body.invars[grid.slice_block_ops]]
        scratch = [padded_bytes(x.aval) for x in body.invars[grid.slice_scratch_ops]]
        found.append(sum(buffers + scratch) + live_bytes(body))
    return found


def of_case(case):
    return functools.partial(case.run, None), jax.eval_shape(case.inputs)


def attention(time, key, value, dtype):
    shapes = [jax.ShapeDtypeStruct((1, time, 1, x), dtype) for x in (key, key, value)]
    return functools.partial(with_gradients, kernels.causal_attention), shapes


def delta_rule(time, width):
    token = jax.ShapeDtypeStruct((1, time, 8, width), jnp.float32)
    shapes = [token] * 4 + [jax.ShapeDtypeStruct((1, time, 8), jnp.float32)]
    return functools.partial(with_gradients, kernels.gated_delta_rule), shapes


LONG = 1 << 20
CALLS = {
    "attention at 32k": lambda: attention(32768, 128, 128, "bfloat16"),
    "attention, wide": lambda: attention(2048, 576, 512, "float32"),
    "decode mla": lambda: of_case(cases.decode("mla", 1, LONG, 128, 512, True, bits=4)),
    "decode mqa": lambda: of_case(cases.decode("gqa", 1, LONG, 512, 1, True, masked=True)),
    "decode mha": lambda: of_case(cases.decode("gqa", 1, LONG, 40, 40, True, "float32")),
    "decode rebuilt": lambda: of_case(cases.decode("rebuilt", 1, LONG, 64, 54, True, bits=8)),
    "delta rule, wide": lambda: delta_rule(LONG, 512),
    "delta rule step, wide": lambda: delta_rule(1, 512),
    "experts": lambda: of_case(cases.grouped(65536, 8, 4096, 4096, "float32").with_backward()),
}


@pytest.mark.lowering
@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_fits_a_v5e_even_if_larger_blocks_are_asked_for(name):
    larger = {"decode_slots": 4096, "decode_bytes": 4 << 20, "grouped": 1024, "delta_chunks": 16}
    with in_mode(blocks=dataclasses.replace(blocks.TPU, **larger)):
        assert 0 < max(vmem_of_kernels("v5e", *CALLS[name]())) <= LIMITS["v5e"]


@pytest.mark.lowering
def test_long_rows_take_blocks_on_a_v6e_that_a_v5e_could_not_hold():
    most = max(vmem_of_kernels("v6e", *CALLS["attention at 32k"]()))
    assert LIMITS["v5e"] < most <= LIMITS["v6e"]


def test_a_cache_too_wide_for_vmem_takes_xla(caplog):
    too_wide = of_case(cases.decode("gqa", 1, 1024, 128, 128, dtype="float32"))
    assert vmem_of_kernels("v5e", *too_wide) == []
    assert "does not fit this TPU's on-chip memory" in caplog.text


@pytest.mark.parametrize(
    ("message", "is_on_chip"),
    [
        ("Ran out of memory in memory space vmem while allocating on stack", True),
        ("XLA:TPU compile permanent error. Ran out of memory in memory space smem.", True),
        ("Shared memory size limit exceeded: requested 262144, available: 232448", True),
        ("Ran out of memory in memory space hbm.\nProgram vmem requirement 1.2M", False),
        ("Out of memory while trying to allocate 8589934592 bytes.", False),
    ],
)
def test_on_chip_memory_is_told_from_device_memory(message, is_on_chip):
    advice = on_chip_advice(RuntimeError(f"RESOURCE_EXHAUSTED: {message}"))
    assert ("KVLAB_KERNELS=xla" in (advice or "")) == is_on_chip
