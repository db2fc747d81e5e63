"""The benchmarks of latency, throughput and memory, at tiny sizes. No speed is asserted."""

import json
import re

import pytest

import kvlab
from benchmarks.common.results import Results
from benchmarks.speed import end_to_end, long_context
from kvlab.configs import io
from kvlab.data.recall import TASKS
from kvlab.errors import KvlabError
from kvlab.offload.policies import POLICIES
from kvlab.retention.policies.scorer import save_scorer
from tests.benchmarks.support import MARKS, assert_drawn, assert_positive, rows_of
from tests.retention.test_learned import random_scorer
from tests.support import TEXT, trainable_config

pytestmark = MARKS


def test_engine(run, llama, tmp_path):
    sizes = "--prompts 4 --rows 2 --longest 32 --prefill 32 --chunk 16"
    run("speed.engine", f"--out . {sizes}", llama)
    rows = rows_of(tmp_path / "engine.json")
    assert_positive(
        rows["Skewed answers"]["seconds"], ["continuous", "fixed batches", "transformers"]
    )
    assert rows["Skewed answers"]["tokens"] == 1 + 4 + 11 + 32
    assert [rows[x]["equal"] for x in ("Skewed answers", "Prefill")] == [1, 1]
    assert len(set(rows["Ten times the prompts"]["peak_cache_bytes"].values())) == 1
    assert_drawn(tmp_path / "engine.png")


def test_serving(run, llama, tmp_path):
    run("speed.serving", "--out . --clients 2 --answer 4 --rounds 1 --requests 40", llama)
    speed, soak = rows_of(tmp_path / "serving.json").values()
    assert_positive(speed["tokens_per_s"], ["generate", "clients", "streaming", "one client"])
    assert speed["equal"] == 1
    assert [soak[x] for x in ("same", "different", "refused", "abandoned")] == [36, 0, 2, 2]
    assert soak["left_running"] == 0


def test_end_to_end(run, llama, tmp_path, monkeypatch):
    save_scorer(random_scorer(kvlab.load(llama), [[1, 2]], features=36), tmp_path / "scorer")
    monkeypatch.setattr(end_to_end, "in_new_process", lambda work, *arguments: work(*arguments))
    monkeypatch.setattr(kvlab, "fit", lambda *_, **__: None)  # which the tests of training run
    sizes = "--share 0.5 --document 64 --prompt 64 --asked 2 --shared 2 --rows 2 --answer 2"
    run("speed.end_to_end", f"--out . --predictor scorer {sizes} --layers 1 1 --turns 1", llama)
    rows = rows_of(tmp_path / "end_to_end.json")
    assert list(rows) == list(end_to_end.PARTS)
    ours, theirs = rows["answers"]["seconds"].values()
    assert rows["answers"]["warm"] == ours["warm"] / theirs["warm"]
    assert rows["prefill"]["bytes"]["full"] == 2 * 64 * 4 * 16 * 2
    assert rows["chat"] == {"learned": 1, "full": 1, "turns": 1}
    assert rows["step"]["budgets"][0] == 32 <= rows["step"]["budgets"][1]
    assert 1 <= rows["questions"]["memory"] <= 2


def test_against_transformers(run, llama, tmp_path):
    flags = "--out . --batches 2 --contexts 64 --prefill-tokens 32 --train-tokens 16"
    run("speed.against_transformers", flags, llama)
    rows = rows_of(tmp_path / "against_transformers.json")
    names = ["Decode, batch 2, context 64", "Prefill of 32 tokens", "Training step"]
    decode, prefill, training = (rows[name] for name in names)
    for row in (decode, prefill, training):
        assert_positive(row["seconds"], ["kvlab", "transformers"])
    assert decode["logit_gap"] < 1e-3
    assert prefill["difference"] < 1e-4
    assert_drawn(tmp_path / "against_transformers.png")


def test_corpus_memory(run, tmp_path):
    io.write_config(trainable_config(), tmp_path / "small.yaml")
    flags = "--preset small.yaml --steps 2 --megabytes 1 2 --formats jsonl"
    printed = run("speed.corpus_memory", flags)
    found = re.match(r"corpus.jsonl: peak (\d+) MB for a corpus of 1 MB, (\d+) MB for 2 ", printed)
    assert all(100 < int(megabytes) < 20_000 for megabytes in found.groups())


def test_training_scale(run):
    printed = run("speed.training_scale", "tokenising --megabytes 1 --tokenizer bytes")
    assert re.fullmatch(r"1 MB: .* on two \(\d\.\d\d times as fast\)\s*", printed)


def test_decode_speed(run, llama):
    flags = "--batches 1 --prompt-tokens 16 --steps 4 --repeats 1"
    _, line = run("speed.decode_speed", flags, llama).splitlines()
    batch, kvlab_speed, peer_speed, ratio = map(float, line.split()[:4])
    assert batch == 1
    assert ratio == pytest.approx(kvlab_speed / peer_speed, rel=0.05, abs=0.01)


def test_expert_cache(run, mixtral, tmp_path):
    for name, row in {"wmt": {"translation": {"en": "N"}}, "xsum": {"document": "N"}}.items():
        lines = (json.dumps(row).replace("N", f"No. {n}") + "\n" for n in range(8))
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    flags = "--translation wmt.jsonl --summarisation xsum.jsonl --out out --slots 3 --batches 4"
    run("speed.expert_cache", f"{flags} --train-prompts 4 --test-prompts 4 --new-tokens 4", mixtral)
    rows = rows_of(tmp_path / "out/results.json")
    for task in ("translation", "summarisation"):
        assert all(0 <= recall <= 1 for recall in rows[f"{task} recall"])
        seconds = {name: x["modelled_seconds"] for name, x in rows[f"{task} 3 4"].items()}
        assert_positive(seconds, POLICIES)
        assert seconds["perfect"] < seconds["lru"]
    measured = rows_of(tmp_path / "out/measured.json")["measured"]
    seconds = {name: x["seconds"] for name, x in measured.items()}
    assert_positive(seconds, {"resident", *POLICIES} - {"perfect"})
    assert_drawn(tmp_path / "out/experts.png")


def test_host_rates(run):
    printed = run("speed.host_rates", "--width 32 --expert-width 8 --layers 1 --rounds 1")
    assert "1,536 bytes" in printed
    assert "--host-gb-per-s" in printed


def test_top_1_experts(run, text, tmp_path):
    sizes = "--experts 12 --layers 1 --vocabulary 300 --steps 2 --route-tokens 128 --passages 4"
    run("speed.top_1_experts", f"--out . {sizes}", text, text)
    cell = rows_of(tmp_path / "results.json")["12"]["8,4"]
    assert 0 < cell["perfect"]["modelled_seconds"] < cell["lru"]["modelled_seconds"]
    assert_drawn(tmp_path / "top_1_experts.png")


def test_sliding_window(run, tmp_path):
    run("speed.sliding_window", "--out . --contexts 64 --window 8 --width 32")
    row = rows_of(tmp_path / "sliding_window.json")["64"]
    assert_positive(row["decode"], ["full", "windowed"])
    assert row["cache_bytes"]["full"] > 8 * row["cache_bytes"]["windowed"]


def test_load_memory(run, llama):
    label, ratio = run("speed.load_memory", "--dtypes float32", llama).rsplit(": ", 1)
    assert label == f"{llama} float32"
    assert float(ratio) > 1


def test_decode_memory(run, llama, tmp_path):
    """Its other half needs the GPU compiler, and is in tests/compilers."""
    printed = run("speed.decode_memory", "--load random --gpus", llama)
    assert printed.endswith("after decoding 8 tokens.\n")
    assert not (tmp_path / "random").exists()


def test_long_context(run, tmp_path):
    recall = Results(tmp_path / "recall.json", {})
    for name in (f"{variant} {task}" for variant in ("mla", "gdn-h") for task in TASKS):
        recall.get(name, lambda: {"accuracy": {256: 0.5}})
    flags = "--contexts 64 --mha-context 64 --hybrids gdn-h --width 48 --mlp-width 32"
    run("speed.long_context", f"--out . --recall recall.json {flags}")
    rows = rows_of(tmp_path / "long_context.json")
    assert_positive(rows["64"]["seconds"], ["mla", "gdn-h", "gdn-h at equal memory"])
    assert_positive(
        rows["against MHA"]["seconds"],
        ["mla", "lrkv, factored", "lrkv, rebuilt", "lrkv, whole keys", "mha"],
    )
    single, batched = (rows["64"]["floors"][x] for x in ("gdn-h", "gdn-h at equal memory"))
    assert batched["arithmetic_floor"] == pytest.approx(4 * single["arithmetic_floor"])
    assert_drawn(tmp_path / "long_context.png")
    floors = {"mla": {"memory": 2e-3, "arithmetic": 1e-3}, "gdn-h at equal memory": {"": 4e-3}}
    row = {"seconds": {"mla": 8e-3, "gdn-h at equal memory": 5e-3}, "floors": floors}
    last = long_context.table(row, "mla").splitlines()[-1]
    assert last == "| gdn-h at equal memory | 5 | 1.25 | 6.40 | 2.00 |"


def test_policy_speed(run, llama, tmp_path):
    flags = "--out . --batch 2 --context 128 --budget 64 --methods dynts h2o:allocation=head+int8"
    printed = run("speed.policy_speed", flags, llama)
    row = rows_of(tmp_path / "policy_speed.json")["Batch 2"]
    assert_positive(row["seconds"], ["dynts", "h2o:allocation=head+int8", "full"])
    assert max(row["floors"], key=lambda name: row["floors"][name]["memory_floor"]) == "full"
    assert_drawn(tmp_path / "policy_speed.png")
    assert run("speed.policy_speed", flags, llama) == printed  # it resumes, and times nothing again
    with pytest.raises(KvlabError, match="budget is 64 there and 96 here"):
        run("speed.policy_speed", f"{flags} --budget 96", llama)


def test_preset_sizes(run):
    printed = run("speed.preset_sizes", "--presets tiny")
    shares = dict(re.findall(r"\| `([\w-]+)` \| [\d.]+M \(([\d.]+)%\) \|", printed))
    assert len(shares) == 9
    # The preset has four heads, and GQA has two KV heads.
    assert [shares[x] for x in ("mha", "gqa", "mqa", "kda")] == ["100.0", "50.0", "25.0", "0.0"]


def test_saved_cache(run, llama, tmp_path):
    run("speed.saved_cache", "--out . --tokens 32 --rounds 1", llama)
    row = rows_of(tmp_path / "saved_cache.json")["32"]
    assert_positive(row["seconds"], ["read", "save", "load"])
    assert (row["tokens"], row["equal"]) == (32, True)


def test_speculative(run, llama, tmp_path):
    (tmp_path / "prose.txt").write_text(TEXT)
    sizes = "--share 0.5 --rows 1 --context 112 --long 112 --short 64 --answer 6"
    run("speed.speculative", f"--out . {sizes}", llama, "prose.txt")
    gain, long, short = rows_of(tmp_path / "speculative.json").values()
    assert all(1 <= gain[task]["gain"] <= 5 for task in ("copying", "free", "sampled"))
    assert gain["host"]["same"] is long["free"]["always drafting"]["same"] is True
    assert 0.4 < gain["host"]["bytes"] < 0.5
    assert short["speed_up"] == short["seconds"][1] / short["seconds"][0]
