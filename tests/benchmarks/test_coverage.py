"""Every runnable benchmark has a case in this folder."""

import re
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_every_runnable_benchmark_has_a_case():
    runnable = {
        ".".join(path.relative_to(BENCHMARKS).with_suffix("").parts)
        for path in BENCHMARKS.rglob("*.py")
        if re.search(r"__main__|^def main\(", path.read_text(), re.MULTILINE)
    }
    cases = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert "accelerator" in runnable
    assert runnable == set(re.findall(r'(?<![\w.])run\(\s*"([\w.]+)"', cases))
