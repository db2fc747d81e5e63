"""Which kernels each variant's programs call on an accelerator. Lowering needs no compiler."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import kvlab
import tests.plugin  # noqa: F401
from kvlab.configs import io
from kvlab.data.corpus import Batch
from kvlab.inference.step import step
from kvlab.model.building import abstract_model
from kvlab.parallel.mesh import _warn_of_unknown_axis
from kvlab.train.planning import step_inputs
from kvlab.train.step import train_step
from kvlab.train.tasks.language_model import next_token_loss
from tests.compilers.targets import kernel_names, lower_for, tracing_for

SPLASH_BACKWARD = {"splash_mha_dq", "splash_mha_dkv"}
FLASH_BACKWARD = {"flash_query_gradient", "flash_key_gradients"}
DELTA = {"delta_rule_pair", "delta_rule_solve", "delta_rule_scan"}
DELTA_BACKWARD = {"delta_rule_solve_backward", "delta_rule_decay_backward"}
# The kernels of a training step, a prefill and a decode step.
KERNELS = {
    "v5e": {
        "delta": ({"delta_rule", "delta_rule_backward"}, {"delta_rule"}, {"delta_rule_step"}),
        "softmax": ({"splash_mha_fwd"} | SPLASH_BACKWARD, {"splash_mha_fwd"}, {"decode_attention"}),
        "cudnn": (set(), set(), set()),
        "experts": ({"gmm", "tgmm"}, {"gmm"}, {"gmm"}),
    },
    "H100": {
        "delta": (DELTA | DELTA_BACKWARD, DELTA, {"delta_rule_scan"}),
        "softmax": ({"flash_forward"} | FLASH_BACKWARD, {"flash_forward"}, {"decode_attention"}),
        "cudnn": ({"fmhaSoftmax", "fmhaSoftmaxBackward"}, {"fmhaSoftmax"}, set()),
        "experts": ({"grouped_matmul", "grouped_outer_sums"}, *[{"grouped_matmul"}] * 2),
    },
}
MOE = {"moe.num_experts": 4, "moe.top_k": 2, "moe.width": 128}
# MLA's keys, and LRKV's when factored, are wider than their values, which cuDNN does not take.
VARIANTS = {
    **{x: ({"attention": x}, "softmax cudnn") for x in ("gqa", "lrkv", "tied")},
    "mla": ({"attention": "mla"}, "softmax"),
    "lrkv-factored": ({"attention": "lrkv", "lrkv.rotary": "factored"}, "softmax"),
    "window": ({"attention": "gqa", "window_layers": "all"}, "softmax cudnn"),
    "kda": ({"attention": "kda"}, "delta"),
    "hybrid": ({"attention": ["gdn", "mla"], "num_layers": 2}, "delta softmax"),
    "experts": ({"attention": "mqa"} | MOE, "softmax cudnn experts"),
}
MESHES = {"alone": {}, "own-mesh": {"tensor": 2, "data": 2}}
ROWS, TIME = 4, 128


def model_of(changes):
    sizes = {"num_layers": 1, "num_heads": 4, "gqa.num_kv_heads": 2, "vocab_size": 512}
    return abstract_model(kvlab.preset("lrkv-128m", dtype="bfloat16", **sizes | changes))


def programs(model):
    ids, token = (jax.ShapeDtypeStruct((ROWS, time), jnp.int32) for time in (TIME, 1))
    batch = Batch(ids, ids, ids, jax.ShapeDtypeStruct(ids.shape, bool))
    cache = jax.eval_shape(lambda model: model.init_cache(ROWS, 2 * TIME), model)
    return {
        "training": (jax.grad(lambda *x: next_token_loss(*x, remat=False)[0]), model, batch),
        "prefill": (functools.partial(step, is_prompt=True, max_filled=0), model, cache, ids),
        "decode": (step, model, cache, token),
    }


@pytest.mark.lowering
@pytest.mark.parametrize("target", KERNELS)
@pytest.mark.parametrize(  # a mesh only wraps the same calls, so one case goes without
    ("variant", "mesh"), [*((x, "own-mesh") for x in VARIANTS), ("experts", "alone")]
)
def test_every_program_calls_its_kernels(variant, mesh, target, caplog):
    changes, parts = VARIANTS[variant]
    for index, (name, program) in enumerate(programs(model_of(changes)).items()):
        expected = set().union(*(KERNELS[target][part][index] for part in parts.split()))
        assert kernel_names(lower_for(target, *program, mesh=MESHES[mesh])) == expected, name
    assert not caplog.records


@pytest.mark.parametrize(
    ("mesh", "kind"),
    [({"data": 4}, AxisType.Auto), ({"data": 4}, AxisType.Explicit), ({"rows": 4}, AxisType.Auto)],
    ids=["data", "explicit", "unknown"],
)
def test_a_kernel_gets_one_devices_rows(mesh, kind, caplog):
    _warn_of_unknown_axis.cache_clear()
    decode = programs(model_of({"attention": "gqa"}))["decode"]
    text = lower_for("v5e", *decode, mesh=mesh, axis_type=kind).as_text()
    (call,) = re.findall(r".*@tpu_custom_call.*", text)
    assert "tensor<1x2x128x256xbf16>" in call
    assert caplog.text.count("does not know the mesh axis 'rows'") == ("rows" in mesh)


def test_kv_heads_that_are_fewer_than_the_devices_are_still_split():
    model = model_of({"attention": "gqa", "num_heads": 32, "gqa.num_kv_heads": 4})

    def decode(model, token):
        return step(model, model.init_cache(ROWS, 512), token)

    token, rows = (jax.ShapeDtypeStruct((ROWS, time), jnp.int32) for time in (1, 256))
    text = lower_for("v5e", decode, model, token, mesh={"tensor": 8}).as_text()
    (call,) = re.findall(r".*@tpu_custom_call.*", text)
    assert "tensor<4x4x128xbf16>, tensor<4x1x128x512xbf16>" in call  # 4 heads, and 1 KV head
    text = lower_for("v5e", lambda model, x: model(x), model, rows, mesh={"tensor": 8}).as_text()
    (call,) = re.findall(r".*@tpu_custom_call.*", text)
    assert "tensor<4x4x256x128xbf16>, tensor<4x1x256x128xbf16>" in call


def test_a_t4_computes_in_float32_and_loops_only_to_recover_from_nan():
    config = kvlab.preset("tiny-moe", attention="gqa", num_layers=1)

    def decode(token):
        model = kvlab.build(config)
        assert model.dtype == "float32"
        return step(model, model.init_cache(ROWS, 8192), token)

    lowered = lower_for("T4", decode, jax.ShapeDtypeStruct((ROWS, 1), jnp.int32))
    assert not kernel_names(lowered)
    assert re.findall(r"stablehlo\.(while|case|if)\b", lowered.as_text()) == ["while"]


def test_a_t4_takes_no_branch_in_a_long_prefill():
    rows = jax.ShapeDtypeStruct((1, 2048), jnp.int32)
    text = lower_for(
        "T4", lambda model, x: model(x), model_of({"attention": "gqa"}), rows
    ).as_text()
    assert not re.search(r"stablehlo\.(case|if)\b", text)


def test_a_profile_names_layers_and_operations():
    model = model_of({"attention": ["gqa", "kda"], "num_layers": 2} | MOE)
    function, *inputs = programs(model)["decode"]
    text = jax.jit(function).lower(*inputs).as_text(debug_info=True)
    for scope in (
        "attention_GQA/decode_attention",
        "attention_GQA/cache_append",
        "attention_KimiDeltaAttention/gated_delta_rule",
        "feed_forward/grouped_matmul",
        "layer_1",
        "output_head",
    ):
        assert scope in text


@pytest.mark.lowering
def test_a_kimi_linear_step_on_a_million_tokens_lowers_for_a_pod():
    config = kvlab.preset("kimi-linear-48b", context=1 << 20, dtype="bfloat16", num_layers=4)
    config = io.resolve(config, {"train.batch_size": 16})
    with tracing_for("v5e", {"fsdp": 2, "expert": 8, "context": 64}) as mesh:
        inputs = step_inputs(abstract_model(config), mesh)
        traced = train_step.trace(next_token_loss, config.train, *inputs, 0)
        lowered = traced.lower(lowering_platforms=("tpu",))
    assert {"delta_rule_backward", "splash_mha_dkv", "tgmm"} <= kernel_names(lowered)
    assert "all_to_all" in lowered.as_text()
