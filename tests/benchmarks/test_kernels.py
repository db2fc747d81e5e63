"""The kernel benchmarks, at tiny sizes."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import accelerator
from benchmarks.kernels import tune_blocks
from kvlab.kernels_pallas.blocks import gpu_blocks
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
    run("accelerator", "--out . --shrink 512 --only Experts")
    printed = run("accelerator", "--out . --shrink 512 --only gqa,")
    rows = rows_of(tmp_path / "accelerator.json")
    assert_positive(rows["Experts"]["seconds"], ["xla", "ragged_dot"])
    assert_positive(rows["Experts, with backward"]["seconds"], ["xla"])
    assert rows["Experts"]["differences"]["ragged_dot"] < 0.02
    assert rows["Experts"]["memory_floor"] > rows["Experts, 8 rows"]["memory_floor"] > 0
    assert 0 < rows["check decode gqa, float32"]["error"] < 1e-4
    assert "check decode gqa, bfloat16" in printed
    assert_drawn(tmp_path / "accelerator.png")
    with pytest.raises(SystemExit):
        run("accelerator", "--out . --shrink 512 --only misspelt")


def test_accelerator_needs_only_jax_and_numpy(tmp_path):
    flags = ["--out", tmp_path, "--shrink", "512", "--only", "Decode MQA"]
    command = [sys.executable, "-c", ONLY_JAX_AND_NUMPY, *flags]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert_positive(rows_of(tmp_path / "accelerator.json")["Decode MQA"]["seconds"], ["xla"])
    assert not (tmp_path / "accelerator.png").exists()


def test_accelerator_says_that_fla_did_not_run(capsys):
    assert accelerator.peers.peers("KDA", ()) == {}
    assert "fla did not run" in capsys.readouterr().out


def test_the_cases_that_are_too_slow_to_run_here_still_trace():
    tables = accelerator.checks("bfloat16"), accelerator.timings(512), tune_blocks.tuning_cases(96)
    for name, case in (item for table in tables for item in table.items()):
        assert case.bytes > 0, name


def test_delta_rule(run, tmp_path):
    printed = run("kernels.delta_rule", "--out . --lengths 16")
    peers = ["tokamax"] if importlib.util.find_spec("tokamax") else []
    assert ("tokamax did not run" in printed) == (not peers)
    rows = rows_of(tmp_path / "delta_rule.json")
    for name in ("KDA, 16 tokens", "KDA, 16 tokens, with backward"):
        assert_positive(rows[name]["seconds"], ["kvlab", "kvlab at any decay", *peers])
    assert_positive(rows["Ten times the tokens"]["seconds_by_length"], ["16 tokens", "160 tokens"])
    assert_drawn(tmp_path / "delta_rule.png")


def test_tune_blocks(run, tmp_path):
    changes = [{}, {"causal_tokens": [32, 32]}, {"no_such_field": 1}]
    (tmp_path / "changes.json").write_text(json.dumps({"causal": changes}))
    flags = "--out runs/tuning.json --changes changes.json --shrink 96 --workers 1"
    printed = run("kernels.tune_blocks", flags)
    default, changed, unknown = json.loads((tmp_path / "runs/tuning.json").read_text())
    assert changed["norms"] == pytest.approx(default["norms"], rel=1e-3)
    assert default["norms"][0] > 0
    assert "no_such_field" in unknown["error"]
    assert printed.count("not timed") == 2
    assert all(hasattr(gpu_blocks(), field) for field in tune_blocks.OPTIONS)
