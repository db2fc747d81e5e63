"""The check that a kernel passes before it serves: its verdicts, and what happens on a failure."""

import dataclasses
import functools
import json
import signal
import sys
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from benchmarks.kernels import cases
from kvlab import kernels_pallas as kernels
from kvlab.kernels_pallas import backend, first_use, interpret, verdicts
from kvlab.kernels_pallas.blocks import TPU
from kvlab.kernels_pallas.causal import tpu as splash
from kvlab.kernels_pallas.causal.api import CausalProbe
from kvlab.kernels_pallas.causal.xla import reference
from kvlab.kernels_pallas.checks import TOLERANCES, relative_error
from kvlab.kernels_pallas.decode.api import DecodeProbe
from kvlab.kernels_pallas.grouped import api as grouped
from kvlab.kernels_pallas.target import in_mode
from tests.compilers.targets import kernel_names, lower_for
from tests.kernels_pallas import faults
from tests.kernels_pallas.support import need_triton
from tests.pods.support import finish, start

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses the interpreter")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def _new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path))
    new_process()


def new_process():
    first_use._failures.clear()
    backend._reported.clear()
    grouped._run.clear_cache()


@pytest.fixture
def install(monkeypatch):
    with interpret("tpu", check=True):
        yield functools.partial(faults.install, patch=monkeypatch.setattr)
    new_process()


def failures():
    return [x.failure for x in verdicts.stored()]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raises", "Mosaic failed"), ("wrong", "differs from XLA's by 0.01"), ("nan", "not finite")],
)
def test_a_failing_kernel_ends_in_xlas_result_and_one_message(fault, cause, install, caplog):
    traced = install(fault)
    assert_close(jax.jit(faults.product)(), faults.PRODUCT)
    assert_close(faults.product(faults.WEIGHTS[..., :4]), faults.PRODUCT[:, :4])  # another class
    assert_close(faults.weight_gradient(), faults.WEIGHT_GRADIENT)
    (message,) = caplog.messages
    assert all(x in message for x in ("grouped_matmul", "megablox", "XLA", cause))
    new_process()
    assert_close(faults.product(), faults.PRODUCT)
    assert len(traced) == 2  # the later process checked nothing


def test_a_wrong_gradient_costs_training_its_kernel_and_not_inference(install, caplog):
    traced = install(backward="wrong")
    assert_close(faults.product(), faults.PRODUCT)
    assert (traced[-1], caplog.messages) == (("multiply", 8), [])
    assert_close(faults.weight_gradient(), faults.WEIGHT_GRADIENT)
    (message,) = caplog.messages
    assert "gradient differs" in message


def test_a_right_kernel_serves_and_is_checked_once_for_each_block_size(install, caplog):
    traced = install()
    for _ in range(2):
        traced.clear()
        new_process()
        assert_close(faults.weight_gradient(), faults.WEIGHT_GRADIENT)
    assert {rows for _, rows in traced} == {8}
    assert ("outer_sums", 8) in traced
    with in_mode(blocks=dataclasses.replace(TPU, grouped=256)):
        faults.product()
    assert (failures(), caplog.messages) == ([None] * 3, [])


def test_a_gradient_is_checked_under_a_mesh_a_scan_and_remat(install, caplog):
    install(backward="wrong")
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        faults.product, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
    )

    def loss(weights):
        return jax.lax.map(jax.checkpoint(sharded), weights[None]).sum()

    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.grad(loss))(faults.WEIGHTS), faults.WEIGHT_GRADIENT)
    assert len(caplog.messages) == 1


def test_a_named_back_end_raises(install):
    install("wrong")
    with pytest.raises(ValueError, match=r"'tpu' implementation .* differs from XLA's"):
        faults.product(implementation="tpu")


def test_the_next_kernel_serves_unless_the_failing_one_was_named(monkeypatch, caplog):
    need_triton()
    failure = {"cudnn": "it raised", "triton": None}
    monkeypatch.setattr(backend, "failure_of", lambda probe, name, *_: failure.get(name, "no"))
    case = cases.causal(1, 64, 1, 1)
    program = functools.partial(jax.make_jaxpr(case.run, 0), None, *jax.eval_shape(case.inputs))
    with interpret("gpu", check=True):
        assert "flash_forward" in str(program())
        failure["triton"] = "it raised"
        with in_mode(preferred="triton"), pytest.raises(ValueError, match="Unset KVLAB_KERNELS"):
            program()
    assert ["falls back to triton" in x for x in caplog.messages] == [True]


def test_a_kernel_that_killed_the_last_process_waits_for_a_renewal(install, caplog, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", new_process)  # other tests share the rest
    script = "from tests.kernels_pallas.test_first_use import *\nfaults.install('kills')\n"
    script += "with interpret('tpu', check=True): faults.product()"
    finish(start("-c", script), status=-signal.SIGKILL)
    traced = install()
    assert_close(faults.product(), faults.PRODUCT)
    assert_close(faults.product(faults.WEIGHTS[..., :4]), faults.PRODUCT[:, :4])
    assert (traced, ["process ended" in x for x in caplog.messages]) == ([], [True])
    (verdicts.folder() / "renewing").touch()  # as if it had ended a renewal
    for expected in (verdicts.KILLED, None):
        with first_use.renewing():
            assert failures() == [expected]


def test_ctrl_c_condemns_no_kernel(install, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, previous))
    released = threading.Event()

    def hang(x):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait()
        raise SystemExit

    for fault in ("interrupted", hang):
        install(fault)
        with pytest.raises(KeyboardInterrupt):
            faults.product()
        assert list(verdicts.folder().iterdir()) == []
    released.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_scheduler_or_a_lost_terminal_condemns_no_kernel(number, install, monkeypatch):
    left, sent = [], threading.Event()

    def end_process(fatal):
        left.append((fatal, signal.getsignal(fatal), list(verdicts.folder().iterdir())))
        sent.set()

    def stopped(x):
        if callable(signal.getsignal(number)):  # or it would end the tests
            signal.pthread_kill(threading.main_thread().ident, number)
            sent.wait()
        return x

    install(stopped)
    monkeypatch.setattr(signal, "raise_signal", end_process)
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        faults.product()
    finally:
        signal.signal(number, previous)
    assert left == [(number, signal.SIG_DFL, [])]


def test_a_kernel_that_hangs_fails_its_check(install, monkeypatch):
    released = threading.Event()
    install(lambda _: released.wait() and sys.exit())
    monkeypatch.setattr(first_use, "_TIMEOUT_S", 0.01)
    assert_close(faults.product(), faults.PRODUCT)
    released.set()
    assert failures() == ["it did not finish in 0.01 s"]


def test_a_renewal_goes_on_after_a_fault_that_also_fails_xla(install, monkeypatch):
    install()
    faults.product()
    monkeypatch.setattr(jax, "clear_caches", new_process)
    fault = jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
    monkeypatch.setattr(grouped.GroupedProbe, "lowered", mock.Mock(side_effect=fault))
    with first_use.renewing():
        assert failures() == []


def test_a_window_that_is_one_token_too_long_fails_in_bf16(monkeypatch):
    def too_long(call, interpret):
        return reference(call._replace(window=call.window + 1))

    monkeypatch.setattr(splash, "attend", too_long)
    x = jax.ShapeDtypeStruct((1, 4096, 1, 64), "bfloat16")
    with interpret("tpu", check=True):
        probe = CausalProbe.like(x, x, x, 1024, False)
        assert "differs" in first_use.failure_of(probe, "splash", "tpu", False)


def test_a_decode_probe_has_nan_wherever_a_kernel_must_not_read():
    scores, values, _ = jax.eval_shape(cases.decode("gqa", 1, 4096, 2, 1, bits=8).inputs)
    _, (part,), lengths, _ = DecodeProbe.like(scores, values, False).inputs(
        np.random.default_rng(0)
    )
    assert np.isfinite(part.scale).sum(axis=(1, 2, 3)).tolist() == lengths.tolist()


def test_a_check_that_is_still_running_elsewhere_condemns_no_kernel(install):
    install()
    faults.product()
    (verdict,) = verdicts.stored()
    verdicts.clear()
    with verdicts.running(verdict):  # a lock belongs to the open file, and not to the process
        verdicts.clear()
        assert (verdicts.find(verdict), len(list(verdicts.folder().iterdir()))) == (None, 1)


def test_a_full_device_condemns_a_kernel_for_this_process_only(install):
    install("device full")
    assert_close(faults.product(), faults.PRODUCT)
    assert failures() == []


def test_a_damaged_or_unwritable_cache_costs_only_a_check(install, tmp_path, monkeypatch):
    install("wrong")
    faults.product()
    (path,) = verdicts.folder().iterdir()
    assert json.loads(path.read_text())["format_version"] == 1
    path.write_text("{")
    for cache in (tmp_path, path):
        monkeypatch.setenv("KVLAB_CACHE", str(cache))
        new_process()
        assert_close(faults.product(), faults.PRODUCT)


def test_an_absent_device_and_the_plain_interpreter_check_nothing(tmp_path, monkeypatch):
    assert kernel_names(lower_for("v5e", faults.product, faults.WEIGHTS)) == {"gmm"}
    traced = faults.install(patch=monkeypatch.setattr)
    with interpret("tpu"):
        faults.product()
    assert (traced, list(tmp_path.iterdir())) == ([("multiply", 8)], [])
    new_process()


def attention():
    def run(implementation, q, k, v):
        return kernels.causal_attention(q, k, v, window=9, implementation=implementation)

    shapes = [(1, 20, 4, 32), (1, 30, 2, 32), (1, 30, 2, 16)]
    return cases.Case("causal", lambda: [cases._normal(1, x, "bfloat16") for x in shapes], run, 0)


REAL = {
    "attention": lambda: attention().with_backward(),
    "delta rule": lambda: cases.delta_rule(1, 9, 1, False).with_backward(),
    "decode": lambda: cases.decode("rebuilt", 1, 50, 2, 8, True, bits=4, masked=True),
    "decode from a pool": lambda: cases.pooled(1, 48, 4, 2, bits=8),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("target", ["tpu", "gpu"])
@pytest.mark.parametrize("name", REAL)
def test_the_real_kernels_pass(name, target, caplog):
    if target == "gpu":
        need_triton()
    case = REAL[name]()
    with interpret(target, check=True):
        program = jax.make_jaxpr(functools.partial(case.run, None))(*jax.eval_shape(case.inputs))
    assert "pallas_call" in str(program)
    assert all(0 < x.error < TOLERANCES["bfloat16"] for x in verdicts.stored())
    assert (len(failures()), caplog.messages) == (1 if "decode" in name else 2, [])


def test_errors_are_relative_and_only_equal_infinities_agree():
    def error(found, expected):
        return relative_error([np.float32(found)], [np.float32(expected)])

    assert error([3, 5, -np.inf], [3, 4, -np.inf]) == pytest.approx(0.2)
    assert error([0], [0]) == 0
    assert not any(error([x, 1], [y, 1]) < 1 for x, y in [(0, -np.inf), (np.inf, 0), (np.nan, 0)])
