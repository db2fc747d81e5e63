import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlab
from kvlab.data import prepared, token_files
from kvlab.data.corpus import load_corpus
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.tokenizer_files import load_tokenizer
from tests.cli.support import run, run_json
from tests.support import trainable_config, write_word_tokenizer

CONFIG = trainable_config()


def write_texts(path, letter, count):
    rows = ({"text": letter * (3 + n % 20) + str(n)} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def first_batches(corpus, count, start=0, rows=None):
    return np.stack(
        [x.tokens for x in itertools.islice(corpus.train_batches(8, 0, start, rows), count)]
    )


def test_token_files_give_the_batches_of_their_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("kvlab.data.encoding._BATCH_CHARACTERS", 64)  # many at once
    text, out = write_texts(tmp_path / "a.jsonl", "a", 100), tmp_path / "tokens"
    result = run_json(capsys, "tokenize", "--data", text, "--out", out)
    texts = [json.loads(line)["text"] for line in text.read_text().splitlines()]
    expected = [[*x.encode(), 256] for n, x in enumerate(texts) if n % 20 != 10]
    stored, plain = load_corpus(out, CONFIG), load_corpus(text, CONFIG)
    assert stored.train.tokens.tolist() == [token for x in expected for token in x]
    assert (result["documents"], result["train_tokens"]) == (100, sum(map(len, expected)))
    assert stored.fingerprint == plain.fingerprint
    np.testing.assert_array_equal(first_batches(stored, 3), first_batches(plain, 3))
    assert "not empty" in run(capsys, "tokenize", "--data", text, "--out", out, status=2).err


def test_token_files_that_do_not_fit_are_refused(tmp_path):
    out = kvlab.tokenize(write_texts(tmp_path / "a.jsonl", "a", 50), tmp_path / "tokens").out
    write_word_tokenizer(tmp_path, ["end", "a"])
    with pytest.raises(kvlab.KvlabError, match="from the tokenizer 'bytes'"):
        load_corpus(out, CONFIG, load_tokenizer(tmp_path))
    with pytest.raises(kvlab.KvlabError, match="holds token files"):
        kvlab.perplexity(kvlab.build(CONFIG), out)
    (out / "train.tokens").write_bytes((out / "train.tokens").read_bytes()[:-2])
    with pytest.raises(kvlab.KvlabError, match=r"train\.tokens is missing or cut short"):
        load_corpus(out, CONFIG)


@pytest.mark.parametrize("name", ["train.tokens", "train.ends", "validation.tokens"])
def test_a_changed_byte_is_refused(tmp_path, name):
    out = kvlab.tokenize(write_texts(tmp_path / "a.jsonl", "a", 50), tmp_path / "tokens").out
    assert load_corpus(out, CONFIG).tokenization_version == TOKENIZATION_VERSION
    flip_bit(out / name, 8)
    with pytest.raises(kvlab.KvlabError, match="does not match its checksum"):
        load_corpus(out, CONFIG)


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_a_large_folder_is_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "_MAX_BYTES_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(token_files, "_BLOCK_BYTES", 24)
    text = write_texts(tmp_path / "a.jsonl", "a", 50)
    out = kvlab.tokenize(text, tmp_path / "tokens").out
    checked, plain = (first_batches(load_corpus(x, CONFIG), 8) for x in (out, text))
    np.testing.assert_array_equal(checked, plain)
    flip_bit(out / "train.tokens", -1)
    rows = load_corpus(out, CONFIG).train
    assert rows[0].tokens[0] == ord("a")
    with pytest.raises(kvlab.KvlabError, match=r"train\.tokens is damaged"):
        rows[len(rows) - 1]
    description = out / "kvlab-tokens.json"
    description.write_text(description.read_text().replace("<u2", "<u4"))
    with pytest.raises(kvlab.KvlabError, match=r"tokens\.json is damaged"):
        load_corpus(out, CONFIG)


def test_of_two_runs_with_one_folder_one_is_refused_and_a_killed_one_leaves_nothing(
    tmp_path, monkeypatch
):
    text, out = write_texts(tmp_path / "a.jsonl", "a", 50), tmp_path / "tokens"
    (out / ".partial-killed").mkdir(parents=True)
    write = token_files.write_token_files

    def write_beside_a_rival(*arguments):
        with ThreadPoolExecutor() as pool, pytest.raises(kvlab.KvlabError, match="Another run"):
            pool.submit(kvlab.tokenize, text, out).result()
        return write(*arguments)

    monkeypatch.setattr(token_files, "write_token_files", write_beside_a_rival)
    assert kvlab.tokenize(text, out).documents == 50
    assert not list(out.glob(".*"))


def test_a_mixture_keeps_its_weights_from_any_step_on_any_host(tmp_path):
    small, large = (write_texts(tmp_path / f"{x}.jsonl", x, n) for x, n in (("a", 40), ("b", 400)))
    data = [small, kvlab.tokenize(large, tmp_path / "tokens").out]
    corpus = load_corpus(data, trainable_config(data={"weights": [3, 1]}))
    batches = first_batches(corpus, 30)
    from_small = (batches != ord("b")).all(axis=-1)
    assert from_small.sum(axis=1).tolist() == [6] * 30
    rows = load_corpus(small, CONFIG).train
    epoch = [rows[n].tokens.tolist() for n in range(len(rows))]
    assert sorted(batches[from_small][: len(epoch)].tolist()) == sorted(epoch)
    np.testing.assert_array_equal(first_batches(corpus, 5, 25, [2, 3]), batches[25:, 2:4])
    by_size = first_batches(load_corpus(data, CONFIG), 30)
    assert (by_size == ord("a")).any(axis=-1).mean() == pytest.approx(0.09, abs=0.02)
    with pytest.raises(kvlab.KvlabError, match="3 data weights for 2"):
        kvlab.fit(CONFIG, data, data_weights=[1, 2, 3])


@pytest.mark.parametrize(
    "wrong",
    [
        *({"data": 5}, {"out": None}, {"tokenizer": 5}, {"add_bos_token": "yes"}),
        *({"text_field": 5}, {"encoding": 5}, {"val_share": "some"}),
    ],
    ids=lambda wrong: min(wrong),
)
def test_an_argument_of_the_wrong_type_is_refused(tmp_path, wrong):
    usual = {"data": write_texts(tmp_path / "a.jsonl", "a", 50), "out": tmp_path / "tokens"}
    with pytest.raises(kvlab.KvlabError):
        kvlab.tokenize(**usual | wrong)
