"""The kernel benchmarks, at tiny sizes."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from benchmarks import accelerator
from benchmarks.common import jobs
from benchmarks.common.results import Results
from benchmarks.kernels import launches, operations, peers, rounds, saving, summary, tuning
from kvlab.kernels_pallas import blocks
from tests.benchmarks.support import MARKS, assert_drawn, assert_positive, rows_of

pytestmark = MARKS

ONLY_JAX_AND_NUMPY = """
import importlib.metadata, runpy, sys
allowed = {"jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", "kvlab", "benchmarks"}
for name in importlib.metadata.packages_distributions().keys() - allowed - sys.stdlib_module_names:
    sys.modules.setdefault(name, None)
from benchmarks.common import timing
timing.PROBE_VALUES, timing.PROBE_SIDES["cpu"] = 1 << 16, 64
runpy.run_module("benchmarks.accelerator", run_name="__main__")
"""


def test_accelerator_checks_and_times_a_kernel_and_its_peer(run, tmp_path):
    run("accelerator", "--out . --shrink 512 --only Experts --worker")
    printed = run("accelerator", "--out . --shrink 512 --only gqa, --worker")
    rows = rows_of(tmp_path / "accelerator.json")
    assert_positive(rows["Experts"]["seconds"], ["kvlab", "xla", "ragged_dot"])
    assert_positive(rows["Experts, with backward"]["seconds"], ["kvlab", "xla"])
    assert rows["Experts"]["differences"]["ragged_dot"] < 0.02
    assert rows["Experts"]["memory_floor"] > rows["Experts, 8 rows"]["memory_floor"] > 0
    assert 0 < rows["check decode gqa, float32"]["error"] < 1e-4
    assert "check decode gqa, bfloat16" in printed
    assert "| Experts, 8 rows | kvlab |" in (tmp_path / "accelerator.md").read_text()
    assert_drawn(tmp_path / "accelerator.png")
    with pytest.raises(SystemExit):
        run("accelerator", "--out . --shrink 512 --only misspelt --worker")


def test_accelerator_needs_only_jax_and_numpy(tmp_path):
    flags = ["--out", tmp_path, "--shrink", "512", "--only", "Decode MQA"]
    flags += ["--parts", "time", "--worker"]
    command = [sys.executable, "-c", ONLY_JAX_AND_NUMPY, *flags]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert_positive(
        rows_of(tmp_path / "accelerator.json")["Decode MQA"]["seconds"], ["kvlab", "xla"]
    )
    assert not (tmp_path / "accelerator.png").exists()


def test_accelerator_says_that_fla_did_not_run(capsys):
    assert peers.peers("KDA", ()) == {}
    assert "fla did not run" in capsys.readouterr().out


def test_the_cases_that_are_too_slow_to_run_here_still_trace():
    tables = operations.checks("bfloat16"), operations.timings(512), tuning.tuning_cases(96)
    for name, case in (item for table in tables for item in table.items()):
        assert case.bytes > 0, name


def test_delta_rule(run, tmp_path):
    printed = run("kernels.delta_rule", "--out . --lengths 16")
    others = ["tokamax"] if importlib.util.find_spec("tokamax") else []
    assert ("tokamax did not run" in printed) == (not others)
    rows = rows_of(tmp_path / "delta_rule.json")
    for name in ("KDA, 16 tokens", "KDA, 16 tokens, with backward"):
        assert_positive(rows[name]["seconds"], ["kvlab", "kvlab at any decay", *others])
    assert_positive(rows["Ten times the tokens"]["seconds_by_length"], ["16 tokens", "160 tokens"])
    assert_drawn(tmp_path / "delta_rule.png")


def test_accelerator_tunes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "GPU", {"causal_tokens": [(32, 32)], "causal_misspelt": [1]})
    monkeypatch.setattr(tuning, "is_better", lambda row: row.get("passed"))
    causal = {"causal": tuning.tuning_cases(512)["causal"]}
    monkeypatch.setattr(tuning, "tuning_cases", lambda shrink: causal)
    assert "times mean nothing" in run(
        "accelerator", "--out . --interpret gpu --parts tune --only causal --worker"
    )
    rows = rows_of(tmp_path / "accelerator.json")
    assert rows["blocks"] == {"causal_tokens": [32, 32]}
    assert "causal_misspelt" in rows["tune causal_misspelt = 1"]["failure"]
    with monkeypatch.context() as patch:
        patch.setenv("KVLAB_BLOCKS", str(tmp_path / "accelerator.json"))
        assert blocks.gpu_blocks().causal_tokens == (32, 32)


def test_accelerator_starts_with_the_saving_and_lowers_a_batch_that_does_not_fit(
    run, tmp_path, monkeypatch
):
    def timed_steps(model, batch, *rest, real=saving._timed_steps):
        if batch > 34:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(model, batch, *rest)

    monkeypatch.setattr(saving, "_timed_steps", timed_steps)
    monkeypatch.setattr(saving, "STEPS", 1)
    monkeypatch.setitem(saving.LLAMAS, "1B", (2, 2048, 2048, 8, 64))
    for _ in range(5):  # a process for each row, and one for the batch that was too large
        with pytest.raises(SystemExit, match=str(jobs.RESTART)):
            run("accelerator", "--out . --shrink 64 --worker")
    rows = rows_of(tmp_path / "accelerator.json")
    assert rows.pop("too large")[saving.LARGEST_BATCH] > 34
    timed = rows.pop(rounds.NAME)["rounds"]
    for name, drafts in {"speculative": 8, "retrieval": 15}.items():
        plain, choosing, check, draft = timed[name]["seconds"].values()
        round_seconds = choosing + drafts * draft + check
        assert timed[name]["speed_up"] == pytest.approx(
            timed[name]["gained"] * plain / round_seconds
        )
    full, equal, largest = rows.values()
    assert full["batch"] == equal["batch"] == 2 < 28 < largest["batch"]
    bf16_bytes = 2 * 2 * 8 * 64 * 2 * 512  # layers, key and value, heads, channels, bytes, tokens
    assert full["bytes_per_sequence"] == pytest.approx(bf16_bytes, rel=0.01)
    assert 16 <= full["bytes_per_sequence"] / equal["bytes_per_sequence"] < 16.5
    assert all(x["peak_bytes"] > x["cache_bytes"] > 0 < x["tokens_per_s"] for x in rows.values())
    printed = run("accelerator", "--out . --shrink 64 --parts model --worker")
    ratio = largest["tokens_per_s"] / full["tokens_per_s"]
    assert re.search(rf"{saving.LARGEST_BATCH} \| {largest['batch']} .* {ratio:.2f}×", printed)
    assert f"| 16 | {timed['retrieval']['speed_up']:.2f}× |" in printed


@pytest.mark.parametrize(("gigabytes", "size"), [(16, "1B"), (60, "8B")])
def test_the_model_is_sized_to_the_device(gigabytes, size, monkeypatch):
    llama = saving.llama
    monkeypatch.setattr(saving, "llama", lambda *x: llama(*x, dtype="bfloat16"))
    assert saving.largest_llama(gigabytes * 1e9) == size


def test_accelerator_names_a_missing_package_before_any_row(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "requirements.txt").write_text("# A comment\nflax>=0.1\nnot-installed>=1\n")
    monkeypatch.setattr(accelerator, "REQUIREMENTS", tmp_path / "requirements.txt")
    with pytest.raises(SystemExit):
        run("accelerator", "--out .")
    assert "whole models need not-installed. Run `pip install" in capsys.readouterr().err
    assert not (tmp_path / "accelerator.json").exists()


def test_tuning_keeps_the_best_change_that_is_right_and_slows_nothing():
    def row(changes, *gains, passed=True):
        return {"changes": changes, "gains": dict(enumerate(gains)), "passed": passed}

    rows = [
        row({"a": 1}, 1.2, 1),
        row({"a": 2}, 1.1, 1),
        row({"a": 3}, 3, 0.9),
        row({"b": 1}, 1.01),
    ]
    rows += [row({"c": 1}, 2, passed=False), {"failure": "too large"}]
    rows += [row({"mosaic_first": [name]}, 2) for name in "xy"]
    found = tuning.best_changes({f"tune {n}": x for n, x in enumerate(rows)})
    assert found == {"a": 1, "mosaic_first": ["x", "y"]}
    assert all(hasattr(blocks.H100, field) for field in tuning.GPU | tuning.MOSAIC)
    assert all(hasattr(blocks.TPU, field) for field in tuning.TPU)


WORKER = """
import os, pathlib, sys, time
from benchmarks.common.jobs import run_jobs
from benchmarks.common.results import Results
rows = {
    "first": lambda: lambda: {"passed": True},
    "kills as it compiles": lambda: os._exit(9),
    "hangs": lambda: lambda: os.utime(sys.argv[1], (0, 0)) or time.sleep(600),
    "last": lambda: lambda: {"passed": True},
}
run_jobs(rows, Results(pathlib.Path(sys.argv[1]), {}), float("inf"))
"""


def test_a_row_that_hangs_or_kills_its_process_costs_that_row_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    path, now = tmp_path / "rows.json", jobs.time.time
    # The hanging row backdates the file, and this clock then jumps past the limit.
    clock = SimpleNamespace(sleep=jobs.time.sleep)
    clock.time = lambda: now() + 1000 * (path.exists() and path.stat().st_mtime == 0)
    monkeypatch.setattr(jobs, "time", clock)
    assert jobs.supervise(lambda: [sys.executable, "-c", WORKER, path], path, 300) == 0
    assert rows_of(path) == {
        "first": {"passed": True},
        "kills as it compiles": {"failure": "it ended its process, with status 9"},
        "hangs": {"failure": "it hung for 300 s"},
        "last": {"passed": True},
    }
    assert summary.failures(Results(path, {})).keys() == {"kills as it compiles", "hangs"}
    assert jobs.supervise(lambda: ["false"], path, 300) == 1  # a worker that cannot even start
    jobs.replace_rows(path, jobs.has_failed, None)
    assert rows_of(path).keys() == {"first", "last"}


def test_tpu_counts(run):
    kda = run("kernels.tpu_counts", "--tokens 1024").splitlines()[2].split(" | ")
    assert kda[1:3] == ["1", str(24 * 2)]
    assert 1 <= float(kda[3]) < 1.05


def test_a_fusion_is_one_launch_of_several_operations():
    program = jax.jit(lambda x: jnp.tanh(x) * x + x).lower(jnp.ones(64)).compile().as_text()
    launched, fused = launches.opcodes(program)
    assert (launched, fused) == ({"fusion": 1}, {"tanh": 1, "multiply": 1, "add": 1})


def test_launches_on_the_cpus_compiler(run, monkeypatch):
    def compile_here(_, function, *inputs, donate):
        return jax.jit(function, donate_argnums=donate).lower(*inputs).compile()

    llama = saving.llama
    monkeypatch.setattr(saving, "llama", lambda size, _, **changes: llama(size, 256, **changes))
    monkeypatch.setattr(launches, "compile_for", compile_here)
    full, learned = re.findall(r"\| (\d+) \| [\d,]+ \|", run("kernels.launches"))
    assert 0 < int(full) < int(learned)
