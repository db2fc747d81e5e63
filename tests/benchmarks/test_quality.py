"""The benchmarks of accuracy and divergence, at tiny sizes."""

import importlib.util
import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

import kvlab
from benchmarks.quality import head_diversity
from kvlab.data.recall import TASKS
from kvlab.report import plots
from tests.benchmarks.conftest import exported
from tests.benchmarks.support import MARKS, assert_drawn, rows_of
from tests.support import TEXT

pytestmark = MARKS


def test_against_kvpress(run, llama, text):
    printed = run("quality.against_kvpress", "--length 64 --kept 40", llama, text)
    # Each of two KV heads keeps 40 tokens, and under StreamingLLM both keep the same ones.
    assert "snapkv: kvlab keeps 80 slots" in printed
    assert "streaming: kvlab keeps 80 slots, at 40 distinct positions" in printed
    assert "tova: kvlab keeps 80 slots, at 40 distinct positions" in printed
    if importlib.util.find_spec("kvpress"):
        assert printed.count("80 of 80 kept slots are the same") == 5
    else:
        assert "kvpress did not run" in printed


def test_agreement(run, llama, tmp_path):
    (tmp_path / "short.txt").write_text(TEXT[:320])
    printed = run(
        "quality.agreement", "--steps 8 --context 64 --max-tokens 256", llama, "short.txt"
    )
    found = {name: float(x) for name, x in re.findall(r"(\w+)=([\d.e+]+)", printed)}
    assert found["equal_greedy_tokens"] == 8
    assert found["perplexity"] == pytest.approx(found["transformers_perplexity"], rel=1e-3)


def test_weight_kl(run, llama, tmp_path):
    lines = (json.dumps({"text": x}) + "\n" for x in (TEXT[:64], TEXT[99:163]))
    (tmp_path / "prose.jsonl").write_text("".join(lines))
    flags = "--out out.json --context 64 --windows 2 --dtypes int8 int4 --speed 1"
    run("quality.weight_kl", flags, llama, "prose.jsonl")
    int8, int4, seconds = rows_of(tmp_path / "out.json").values()
    assert 0 < max(int8["kl"]["prose"]) < min(int4["kl"]["prose"])
    assert int4["share_of_bf16"] < int8["share_of_bf16"] < 0.6
    assert list(seconds) == ["exact", "int8", "int4"]


def test_cache_kl(run, llama, tmp_path):
    kinds = {"prose": [TEXT[:64], "short", TEXT[99:163]], "code": [TEXT[300:364], TEXT[-64:]]}
    for kind, texts in kinds.items():
        lines = (json.dumps({"text": x}) + "\n" for x in texts)
        (tmp_path / f"{kind}.jsonl").write_text("".join(lines))
    flags = "--out out.json --context 64 --windows 2 --ratio 8 --methods k8v4 h2o:sinks=1+int8"
    printed = run("quality.cache_kl", flags, llama, "prose.jsonl", "code.jsonl")
    full, k8v4, h2o = rows_of(tmp_path / "out.json").values()
    assert full["cache_bytes"] - full["bf16_bytes"] == 63 * 4 * 16 * 2
    slot = h2o["cache_bytes"] / h2o["budget"]
    assert full["cache_bytes"] / 8 - slot < h2o["cache_bytes"] <= full["cache_bytes"] / 8
    texts = [x for texts in kinds.values() for x in texts if x != "short"]
    expected = kvlab.perplexity(llama, texts, cache_dtype="k8v4", kl=True, context=64)
    assert f"{expected.kl:.3g} ± {expected.kl_standard_error:.2g}" in printed
    assert k8v4["cache_bytes"] == expected.cache_bytes
    assert run("quality.cache_kl", flags, llama, "prose.jsonl", "code.jsonl") == printed


def test_the_quantised_peer_scores_as_it_would_one_token_at_a_time(llama, monkeypatch):
    from transformers import QuantizedCache, cache_utils

    from benchmarks.quality import quantised_peer

    class Rounding(cache_utils.QuantizedLayer):
        """Stands in for a backend. Each flush changes the codes again, as a real one may."""

        def _quantize(self, tensor, axis):
            return (9 * tensor).round().char()

        def _dequantize(self, codes):
            return codes / 10

    monkeypatch.setattr(cache_utils, "HQQQuantizedLayer", Rounding)
    peer, window = quantised_peer.Peer(llama), np.array(list(TEXT[:300].encode()))
    assert QuantizedCache("hqq", peer.model.config).layers[0].residual_length == 128
    found = peer.score("hqq-8", window)
    assert found["bf16_bytes"] == 4 * 16 * (129 + 2 * 127)  # just before the second flush
    monkeypatch.setattr(quantised_peer, "pieces", lambda n, _: (np.s_[i : i + 1] for i in range(n)))
    assert found == pytest.approx(peer.score("hqq-8", window), rel=1e-4)
    assert found["kl"] > 0.01


def test_compression(run, llama, text, tmp_path):
    flags = "--ratios 0.75 --steps 2 --context 32 --windows 1 --calibration-tokens 256 --out ."
    run("quality.compression", f"{flags} --methods greedy mla --distil greedy --heads", llama, text)
    rows = rows_of(tmp_path / "compression.json")
    original, heads = rows.pop("original"), rows.pop("0.75 heads")
    assert (original["cache_ratio"], original["kl"]) == (1, pytest.approx(0, abs=1e-6))
    assert list(rows) == ["0.75 greedy", "0.75 mla", "0.75 greedy, 2 steps"]
    for name, row in rows.items():
        assert 0.5 <= row["cache_ratio"] <= 0.75, name
        assert 0 < row["kl"] < math.inf, name
    assert list(heads) == ["original", "lrkv", "mla", "gqa", "mqa", "untrained"]
    assert_drawn(tmp_path / "pca/diversity.png")


def test_head_diversity(run, text, tmp_path):
    flags = "--out . --steps 2 --rows 2 --context 16 --layers 1 --head-dim 8 --seeds 1"
    run("quality.head_diversity", f"{flags} --models lrkv:rank=4", text)
    (row,) = rows_of(tmp_path / "diversity.json").values()
    assert 0 < row["val_loss"] < 1.2 * math.log(257)
    assert 4 < row["rank"] <= 5  # six centred heads, all but untrained
    assert_drawn(tmp_path / "diversity.png")
    runs = {"a": (1, 2, 3), "b": (4, 5, 6)}
    table = head_diversity.table({x: [row | {"rank": y} for y in runs[x]] for x in runs})
    assert "| 5.0000 ± 1.0000 |" in table
    assert "Effective rank: F = 13.5, p = 0.021" in table  # 3 (1.5² + 1.5²) over a variance of 1


def test_needle(run, tmp_path):
    llama = exported(tmp_path / "llama", context=1536)  # the story alone is 600 byte tokens
    flags = "--out . --length 1400 --samples 2 --tasks needle --cache-dtypes int8 --kvpress"
    printed = run("quality.needle", f"{flags} --policies snapkv:pool=7", llama)
    rows = {name.split()[0]: x for name, x in rows_of(tmp_path / "needle.json").items()}
    full, snapkv = rows["full"], rows["snapkv:pool=7"]
    # An eviction frees an eighth of the budget, which a short answer does not fill again.
    assert 0.25 * 7 / 8 < snapkv["cache_bytes"] / full["cache_bytes"] <= 0.25
    assert snapkv["budget"] < 330  # its stored queries and statistics take the place of slots
    assert rows["int8"]["cache_bytes"] < 0.5 * full["cache_bytes"]
    # A model with random weights can neither find a needle nor quote.
    assert "| full |  | 100.0% | 0 ± 0 | 0 ± 0 | 0 ± 0 | 0 ± 0 | 4 of 4 |" in printed
    if importlib.util.find_spec("kvpress"):
        presses = rows["kvpress"]
        assert presses.pop("full")["answers"] == full["answers"][:2]
        assert all(0.2 < x["cache_bytes"] / full["cache_bytes"] < 0.35 for x in presses.values())
    else:
        assert "kvpress did not run" in printed


def test_recall_training(run, tmp_path):
    flags = "--out . --steps 2 --variants mla --layers 1 --lengths 16 --samples 2"
    run("quality.recall_training", flags)
    rows = rows_of(tmp_path / "recall.json")
    assert list(rows) == [f"mla {task}" for task in TASKS]
    for row in rows.values():
        assert row["val_loss"] == pytest.approx(math.log(257), rel=0.2)
        assert 0 <= row["accuracy"]["16"] < 0.5
    assert_drawn(tmp_path / "recall.png")


def test_retrieval_counts_the_full_caches_answers_that_are_kept(run, llama, tmp_path, monkeypatch):
    def generate(model, questions, *, document, policy, **_):
        """Quotes the document, which under a policy has lost its digits."""
        assert document.endswith("\n\n"), "the question would run on from its last word"
        text = re.sub(r"\d", "", document) if policy else document
        outputs = [SimpleNamespace(text=text)] * len(questions)
        return SimpleNamespace(outputs=outputs, cache_bytes=1 if policy else 8, tokens_per_check=1)

    monkeypatch.setattr(kvlab, "generate", generate)
    (tmp_path / "prose.txt").write_text(TEXT)
    printed = run("quality.retrieval", "--out . --lengths 640 --documents 1", llama, "prose.txt")
    full, lossy = rows_of(tmp_path / "retrieval.json").values()
    assert all(full["right"])
    assert lossy["right"] == [x in ("name", "quotation") for x in lossy["kinds"]]
    assert "40%" in printed


def test_frontier_chart_draws_each_method_in_order_of_ratio(run, tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text(
        "method,ratio,target_ratio,answers_kept,answers_kept_low_95,answers_kept_high_95,"
        "kl,kl_low_95,kl_high_95\nfull,0.5,,1,,,0,,\nstreaming,16,16,0.1,0,0.2,0.4,0.3,0.5\n"
        "streaming,8,8,0.3,0.2,0.4,0.2,0.1,0.3\nint8,1.9,,0.9,,,0.01,,\n"
    )
    figures = []
    monkeypatch.setattr(plots, "write_png", lambda figure, _: figures.append(figure))
    run("quality.frontier_chart", "results.csv --out chart.png")
    answers, kl = ({x.get_label(): [*x.get_ydata()] for x in ax.lines} for ax in figures[0].axes)
    assert answers == {"Sliding window, 16-bit cache": [0.3, 0.1], "int8": [0.9]}
    assert list(kl.values()) == [[0.2, 0.4], [0.01]]
