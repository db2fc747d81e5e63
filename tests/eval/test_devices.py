import functools

import jax
import pytest

import kvlab
from kvlab.eval import devices
from kvlab.kernels_pallas import interpret
from kvlab.kernels_pallas.grouped import api as grouped
from tests.cli.support import run, run_json
from tests.compilers.targets import tracing_for
from tests.kernels_pallas import faults


@pytest.mark.parametrize(
    ("target", "dtype", "backends"),
    [
        ("v5e", "bfloat16", ["splash", "pallas", "pallas", "megablox"]),
        ("H100", "bfloat16", ["cudnn", "triton", "triton", "triton"]),
        ("T4", "float32", ["xla"] * 4),
    ],
)
def test_it_names_each_operations_back_end(target, dtype, backends):
    with tracing_for(target):
        result = kvlab.devices()
    assert (result.dtype, [x.backend for x in result.operations.values()]) == (dtype, backends)
    reason = {"v5e": "splash supports", "H100": "packed rows take triton", "T4": "Ampere"}[target]
    assert reason in result.operations["causal_attention"].reason


@pytest.mark.slow
def test_the_check_passes_here(capsys):
    result = run_json(capsys, "devices", "--check")
    assert {"platform", "jax", "operations"} <= result.keys()
    assert [x["passed"] for x in result["operations"].values()] == [True] * 4
    assert result["operations"]["gated_delta_rule"]["error"] > 0  # so it was another computation


def test_the_check_reports_a_wrong_a_non_finite_and_a_crashing_kernel(monkeypatch, capsys):
    def error(case):
        if case.operation == "grouped_matmul":
            raise RuntimeError("Mosaic failed to compile")
        return {"causal_attention": 1e-7, "decode_attention": 0.5}.get(case.operation, float("nan"))

    monkeypatch.setattr(devices, "_prepared", lambda *x: functools.partial(float, error(*x)))
    output, errors = run(capsys, "devices", "--check", status=1)
    assert all(x in output for x in ("passed", "error is over", "not finite", "Mosaic failed"))
    assert "decode_attention, gated_delta_rule, grouped_matmul failed" in errors
    assert "KVLAB_KERNELS=xla" in errors
    assert all(x in output for x in ("int4 slots", "budgets by head", "Gated DeltaNet"))


def test_it_shows_a_stored_verdict_and_the_check_renews_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "_prepared", lambda *_: float)
    monkeypatch.setattr(jax, "clear_caches", grouped._run.clear_cache)  # other tests share the rest
    faults.install("wrong", patch=monkeypatch.setattr)
    with interpret("tpu", check=True):
        faults.product()
        status = kvlab.devices(check=True).operations["grouped_matmul"]
    assert (status.backend, status.passed) == ("xla", False)
    assert "megablox, interpreted: FAILED its check, as its result" in run(capsys, "devices")[0]
    faults.install(patch=monkeypatch.setattr)
    (verdict,) = run_json(capsys, "devices", "--check")["verdicts"]
    assert (verdict["operation"], verdict["failure"]) == ("grouped_matmul", None)
    grouped._run.clear_cache()
