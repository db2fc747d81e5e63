import json
import re
import shutil

import numpy as np
import pytest

import kvlab
from kvlab.compression.distillation import prepare
from kvlab.compression.pipeline import saved_stage
from kvlab.compression.text import Calibration
from kvlab.model.weights import named_arrays
from tests.cli.support import run, run_json
from tests.kernels_pallas.support import assert_close
from tests.support import (
    TEXT,
    assert_same_arrays,
    files_in,
    forward,
    random_model,
    random_tokens,
    trainable_config,
)

pytestmark = pytest.mark.slow

QUICK = {"context": 16, "calibration_tokens": 1024, "batch_size": 8, "progress": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compress")
    (folder / "text.txt").write_text(TEXT)
    kvlab.save(random_model(trainable_config(num_heads=4)), folder / "source")
    return folder


def compress(folder, **options):
    return kvlab.compress(folder / "source", folder / "text.txt", **QUICK | options)


def test_the_command_writes_an_ordinary_run_and_leaves_the_source_alone(folder, tmp_path, capsys):
    before, out = files_in(folder), tmp_path / "small"
    command = ("compress", "--model", folder / "source", "--data", folder / "text.txt")
    command += ("--out", out)
    command += ("--cache-ratio", 0.5, "--calibration-tokens", 1024, "--batch-size", 8)
    result = run_json(capsys, *command, "--ranks", "greedy")  # which the reruns below keep
    model = kvlab.load(out)
    assert (result["method"], result["cache_ratio"]) == ("lrkv", 0.5)
    assert result["step_flops_ratio"] > 1
    assert model.config.max_positions is None  # as the source's, so longer prompts stay allowed
    assert result["ranks"] == model.config.lrkv_ranks
    assert result["cache_bytes_per_token"] == 2 * 4 * 8 * 4 / 2
    assert (out / "ranks.png").exists()
    assert list(result["kl_by_text"]) == ["data", "prose", "code", "maths"]
    assert result["kl"] == result["kl_by_text"]["data"] != result["kl_by_text"]["code"]
    assert run_json(capsys, *command) == result
    refusal = run(capsys, *command, "--steps", 2, status=2).err
    assert "holds a different run" in refusal
    assert "--model" not in refusal  # a converted model cannot be compressed again
    onto_the_source = [folder / "source" if x == out else x for x in command]
    assert "Choose another --out" in run(capsys, *onto_the_source, status=2).err
    assert files_in(folder) == before
    assert kvlab.fit(model=out, data=folder / "text.txt", steps=1).step == 1


def test_the_top_of_the_stated_range_keeps_the_logits(folder):
    with pytest.raises(kvlab.KvlabError, match=r"from 0.25 to 1.25 of") as refused:
        compress(folder, cache_ratio=0.2, method="lrkv")
    result = compress(folder, cache_ratio=float(re.search(r"to (\S+) of", str(refused.value))[1]))
    tokens = random_tokens(2, 16)
    assert_close(
        forward(result.model, tokens), forward(kvlab.load(folder / "source"), tokens), 2e-4
    )
    assert abs(result.kl) < 1e-5


def test_distilling_lowers_the_kl_trains_only_attention_and_resumes(folder, tmp_path, monkeypatch):
    plain = compress(folder, cache_ratio=0.5, method="mla")
    options = {
        "cache_ratio": 0.5,
        "method": "mla",
        "steps": 60,
        "settings": {"train.learning_rate": 0.01, "train.checkpoint_every": 40},
        "out": tmp_path,
    }
    distilled = compress(folder, **options)
    assert distilled.kl < 0.9 * plain.kl
    assert distilled.cache_ratio == 0.5
    for name, x in named_arrays(kvlab.load(folder / "source")).items():
        if ".attention." not in name:
            np.testing.assert_array_equal(named_arrays(distilled.model)[name], x)
    # As if it had been killed at step 40.
    shutil.rmtree(tmp_path / "checkpoints")
    shutil.rmtree(next(tmp_path.glob("distilling-*/checkpoints/60")))
    monkeypatch.setattr("kvlab.compression.pipeline.Calibration", None)
    assert_same_arrays(compress(folder, **options).model, distilled.model)


def test_a_stored_conversion_with_spare_columns_still_has_its_ranks_searched(folder, tmp_path):
    options = {"cache_ratio": 0.5, "ranks": "learned", "steps": 2, "sampled_share": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvlab.compression.pipeline.saved_stage", None)
        with pytest.raises(TypeError):  # once it has written run.json
            compress(folder, **options, out=tmp_path)
    wide = compress(folder, cache_ratio=1.0, method="lrkv", sampled_share=0).model
    saved_stage(tmp_path / "converted", 0, wide, lambda: (wide, {"start_ranks": [[2, 2]]}))
    assert compress(folder, **options, out=tmp_path).cache_ratio == 0.5
    assert list(tmp_path.glob("distilling-*/rank-search/checkpoints/1"))


def test_a_training_run_is_not_resumed_as_a_compression(folder, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "num_layers": 1}))
    with pytest.raises(kvlab.KvlabError, match=r"of another kind\. Choose another --out\.$"):
        compress(folder, cache_ratio=0.5, out=tmp_path)


def test_a_folder_that_orbax_could_not_read_back_is_refused(folder, tmp_path):
    with pytest.raises(kvlab.KvlabError, match=r"\[1\] in square brackets"):
        compress(folder, cache_ratio=0.5, out=tmp_path / "run [1]")
    with pytest.raises(kvlab.KvlabError, match="in square brackets"):
        kvlab.save(kvlab.load(folder / "source"), tmp_path / "run [1]")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's reads
def test_a_damaged_result_is_made_again_and_kept(folder, tmp_path, capsys):
    first = compress(folder, cache_ratio=0.5, sampled_share=0, out=tmp_path)
    (tmp_path / "checkpoints/0/weights/manifest.ocdbt").unlink()
    compress(folder, cache_ratio=0.5, out=tmp_path, progress=True)
    assert_same_arrays(kvlab.load(tmp_path), first.model)
    assert len(list(tmp_path.glob("checkpoints/damaged-0-*"))) == 1
    assert "Converting to gqa 1/1" in capsys.readouterr().err


def test_sampled_rows_are_whole_and_the_users_short_documents_are_joined(folder, tmp_path):
    (lines := tmp_path / "lines.jsonl").write_text('{"text": "Line 1."}\n' * 400)
    model = kvlab.load(folder / "source")
    rows = prepare(model, lines).text.corpus(8, 0, repeat_given=False).train
    is_whole = [bool((rows[n].segment_ids == 1).all()) for n in range(len(rows))]
    assert is_whole == [True] * 6 + [False] * 2
    assert b"Line 1." in bytes(rows[7].tokens.clip(0, 255).tolist())
    result = kvlab.compress(model, cache_ratio=0.5, **QUICK)
    assert result.kl == pytest.approx(np.mean([*result.kl_by_text.values()]))
    for context in (16, 6):
        text = prepare(model, lines, sampled_share=0, context=context).text
        batch = next(Calibration(text, 1024, 0, length=16).batches())
        assert batch.tokens.shape[1] == 16
        assert (batch.segment_ids <= 1).all()
        assert batch.segment_ids.mean() > 0.95


def test_every_row_starts_with_the_tokenizers_bos(folder, monkeypatch):
    model = kvlab.load(folder / "source")
    plain = prepare(model, folder / "text.txt").text.given.train[3].tokens
    monkeypatch.setattr(type(model.tokenizer), "added_ids", ([256], []))
    text = prepare(model, folder / "text.txt").text
    assert text.given.train[3].tokens.tolist() == [256, *plain[:-1]]
    held_out = [x.validation for x in text.held_out(64).values()]
    for rows in (text.corpus(8, 0, repeat_given=False).train, *held_out):
        assert {rows[n].tokens[0] for n in range(len(rows))} == {256}


def test_the_users_text_is_among_even_the_fewest_rows(folder):
    text = prepare(
        kvlab.load(folder / "source"), folder / "text.txt", context=16, batch_size=1
    ).text
    rows = text.corpus(2, 0, repeat_given=False).train_batches(2, 0, 0, None)
    found = [text.model.tokenizer.decode(row) for row in next(rows).tokens]
    assert sum(row in TEXT for row in found) == 1


def test_a_run_that_names_no_sampled_share_resumes_without_one(folder, tmp_path):
    first = compress(folder, cache_ratio=0.5, sampled_share=0, out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["sampled_share"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    for _ in range(2):
        assert compress(folder, cache_ratio=0.5, out=tmp_path).kl == first.kl
    with pytest.raises(kvlab.KvlabError, match="sampled_share is 0"):
        compress(folder, cache_ratio=0.5, sampled_share=0.5, out=tmp_path)


def test_linear_layers_are_left_and_named(folder):
    source = random_model(
        trainable_config(num_layers=2, attention=["gdn", "mha"], dtype="bfloat16")
    )
    result = kvlab.compress(
        source, folder / "text.txt", cache_ratio=0.7, method="gqa", sampled_share=0, **QUICK
    )
    assert (result.linear_layers, result.cache_ratio, result.ranks) == ([0], 0.5, {})
    assert 0 < result.kl < 1
    assert_same_arrays(result.model.blocks[0], source.blocks[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_ratio": 1.3}, "from 0.25 to 1.25"),
        ({"cache_ratio": float("nan")}, "from 0.25 to 1.25"),
        ({"cache_ratio": 0.1, "method": "gqa"}, "As GQA, .* from 0.25 to 1 "),
        ({"cache_ratio": 0, "method": "mla"}, "As MLA, .* from 0.0469 to 1 "),
        ({"method": "mal"}, "Did you mean 'mla'"),
        ({"ranks": "greedy", "method": "mla"}, "Only LRKV has ranks"),
        ({"calibration_tokens": 100}, "at least 128"),
        ({"sampled_share": 1.5}, "from 0 to 1"),
        ({"settings": {"width": 8}}, "cannot change width"),
        ({"settings": ["train.steps=2"]}, "must be a dict"),
        ({"cache_ratio": "half"}, "not 'half'"),
        ({"method": ["mla"]}, "Unknown method"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(folder, tmp_path, options, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        compress(folder, **{"cache_ratio": 0.5} | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_too_little_text_and_models_that_do_not_convert_are_refused(folder, tmp_path):
    (tmp_path / "short.txt").write_text(TEXT[:100])
    with pytest.raises(kvlab.KvlabError, match="needs at least 128"):
        kvlab.compress(folder / "source", tmp_path / "short.txt", cache_ratio=0.5, sampled_share=0)
    for attention, message in {"mla": "only MHA, GQA and MQA", "gdn": "only linear"}.items():
        with pytest.raises(kvlab.KvlabError, match=message):
            kvlab.compress(random_model(trainable_config(attention=attention)), cache_ratio=0.5)
