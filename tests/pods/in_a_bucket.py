"""Checks that test_bucket.py runs, in a process whose clients know only the emulator."""

import json
import os
from pathlib import Path

import pytest

import kvlab
from kvlab.data.corpus import load_corpus
from kvlab.inference.engine import Engine
from kvlab.io import files
from kvlab.retention.policies.predictor import load_predictor
from tests.support import TEXT, assert_same_arrays, random_model, trainable_config

MODEL = trainable_config(context=64)


def saving():
    model, out = random_model(MODEL), files.as_path(OUT)
    files.write_text(out / "checkpoints/0/weights/_METADATA", "{")  # as a killed save leaves it
    kvlab.save(model, Path(OUT))  # pathlib makes it gs:/bucket/out
    assert_same_arrays(kvlab.load(OUT), model)
    assert_same_arrays(kvlab.load(f"{OUT}/checkpoints/0/"), model)
    with pytest.raises(kvlab.KvlabError, match="not empty"):
        kvlab.save(model, OUT)
    with pytest.raises(kvlab.KvlabError, match="must be on a local disk"):
        kvlab.export(model, "gs://bucket/exported")
    with pytest.raises(kvlab.KvlabError, match="Found no checkpoint"):
        kvlab.load("gs://bucket/nothing")
    with pytest.raises(kvlab.KvlabError, match="bucket's name"):
        kvlab.pca("./missing", data="text.txt", out="gs://no-such-bucket/out")
    files.write_text(files.as_path("gs://bucket/hub/config.json"), "{}")
    with pytest.raises(kvlab.KvlabError, match="must be on a local disk"):
        kvlab.load("gs://bucket/hub")


def token_files():
    kvlab.tokenize("text.txt", OUT)
    local, remote = (next(load_corpus(x, MODEL).train_batches(200, 0)) for x in ("text.txt", OUT))
    assert_same_arrays(remote, local)


def logs_and_listings():
    import gcsfs

    out = files.as_path(OUT)
    for row in range(3):
        files.append_log(out / "log.jsonl", {"row": row})
    assert files.read_log(out / "log.jsonl") == [{"row": 0}, {"row": 1}, {"row": 2}]
    assert len(list(out.glob("*"))) == len(files.entries(out)) == 1
    another_host = gcsfs.GCSFileSystem(token="anon", skip_instance_cache=True)
    another_host.pipe(f"{OUT}/new", b"new")
    assert (out / "new").exists()
    assert len(files.entries(out)) == 2


def compare_and_pca():
    options = {"preset": trainable_config(), "data": "text.txt", "out": f"{OUT}/compare"}
    first = kvlab.compare("mha", **options)
    assert kvlab.compare("mha", **options) == first
    assert "iframe" in first._repr_html_()
    for _ in range(2):
        kvlab.pca(f"{OUT}/compare/mha/seed-0", data="text.txt", max_tokens=256, out=f"{OUT}/pca")
    names = [path.name for path in files.entries(files.as_path(f"{OUT}/pca"))]
    assert {"diversity.png", "pca.json", "spectra.png", "spectra.pdf", "results.csv"} <= {*names}


def compress():
    options = {"cache_ratio": 0.8, "calibration_tokens": 256, "batch_size": 4, "steps": 2}
    result = kvlab.compress(random_model(MODEL), "text.txt", out=OUT, **options)
    assert_same_arrays(kvlab.load(OUT), result.model)


def routes():
    model = random_model(trainable_config(moe={"num_experts": 4, "top_k": 2, "width": 8}))
    kvlab.train_routes(model, "text.txt", OUT, max_tokens=64, epochs=1)
    trace = "gs://bucket/trace.safetensors"
    recorded = kvlab.record_routes(model, ["Line"], trace, route_predictor=OUT, max_new_tokens=2)
    assert kvlab.replay_routes(trace, 2) == kvlab.replay_routes(recorded.trace, 2)
    with pytest.raises(kvlab.KvlabError, match="exists"):
        kvlab.record_routes(model, ["Line"], trace)


def reasoning_and_dynts():
    model = random_model(MODEL)
    rows = [{"problem": f"{n}?", "answer": n, "response": f"Hm. </think> {n}"} for n in range(6)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"responses": "sums.jsonl", "instruction": "", "epochs": 1}
    trained = kvlab.train_dynts(model, "sums.jsonl", f"{OUT}/dynts", **options)
    assert kvlab.train_dynts(model, "sums.jsonl", f"{OUT}/dynts", **options) == trained
    assert load_predictor(f"{OUT}/dynts").model == model.fingerprint()
    options = {"instruction": "", "max_new_tokens": 4, "batch_size": 2, "out": f"{OUT}/answers"}
    options |= {"policy": kvlab.DynTS(budget=32, predictor=f"{OUT}/dynts")}
    kvlab.reasoning(model, "sums.jsonl", **options)
    (log,) = files.as_path(f"{OUT}/answers").glob("*/*.jsonl")
    assert sorted(row["problem"] for row in files.read_log(log)) == list(range(6))
    submitted = []
    Engine.submit = lambda _, *requests: submitted.extend(requests)
    kvlab.reasoning(model, "sums.jsonl", **options)
    assert not submitted  # a second call finds every answer


if __name__ == "__main__":
    assert os.environ["STORAGE_EMULATOR_HOST"].startswith("http://127.0.0.1:")
    Path("text.txt").write_text(TEXT)
    checks = (saving, token_files, logs_and_listings, compare_and_pca, compress, routes)
    for check in (*checks, reasoning_and_dynts):
        OUT = f"gs://bucket/{check.__name__}"
        check()
