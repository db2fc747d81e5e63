import json
import tracemalloc

import numpy as np
import pytest

import kvlab
from kvlab import text_files
from kvlab.data import token_files
from kvlab.data.corpus import load_corpus
from kvlab.data.tokenizers import load_tokenizer
from tests.support import TEXT, trainable_config, write_word_tokenizer

CONFIG = trainable_config()


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def all_tokens(corpus):
    return np.concatenate([corpus.train.tokens, corpus.validation.tokens])


def test_text_is_tokenised_once_and_again_when_it_changes(data, monkeypatch):
    first = load_corpus(data, CONFIG)
    with monkeypatch.context() as patch:
        patch.setattr(token_files, "_tokenise", None)
        assert load_corpus(data, CONFIG).fingerprint == first.fingerprint
    data.write_text(TEXT.upper())
    assert bytes(all_tokens(load_corpus(data, CONFIG))[:-1].tolist()) == TEXT.upper().encode()


def test_a_truncated_token_file_is_made_again(data):
    corpus = load_corpus(data, CONFIG)
    expected = all_tokens(corpus)
    with open(corpus.train.tokens.filename, "r+b") as file:  # noqa: PTH123
        file.truncate(10)
    np.testing.assert_array_equal(all_tokens(load_corpus(data, CONFIG)), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_blocks_split_no_word_character_or_line_ending(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 37)
    write_word_tokenizer(tmp_path, ["<end>", "naïve", "€uro"])
    (tmp_path / "text.txt").write_bytes(("naïve €uro\r\n" * 100).encode(encoding))
    corpus = load_corpus(tmp_path / "text.txt", CONFIG, load_tokenizer(tmp_path))
    assert all_tokens(corpus).tolist() == [1, 2] * 100 + [0]
    assert text_files.read_text(tmp_path / "text.txt") == "naïve €uro\n" * 100


def test_ids_past_16_bits_survive(tmp_path):
    write_word_tokenizer(tmp_path, [f"w{n}" for n in range(70_000)])
    (tmp_path / "text.txt").write_text("w69999 " * 100)
    corpus = load_corpus(tmp_path / "text.txt", CONFIG, load_tokenizer(tmp_path))
    assert (
        set(next(corpus.train_batches(2, seed=0)).tokens[:, 0]) == {corpus.largest_id} == {69_999}
    )


@pytest.mark.parametrize("name", ["one.txt", "many.jsonl"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1 << 16)
    peaks = []
    for copies in (100, 1000):
        (tmp_path / name).write_text((json.dumps({"text": TEXT}) + "\n") * copies)
        tracemalloc.start()
        load_corpus(tmp_path / name, CONFIG)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_tfrecord_dataset_is_told_how_to_convert(tmp_path):
    (tmp_path / "books" / "1.0.0").mkdir(parents=True)
    (tmp_path / "books" / "1.0.0" / "dataset_info.json").write_text('{"name": "books"}')
    with pytest.raises(kvlab.KvlabError, match=r"tfds build books.*TensorFlow"):
        load_corpus("tfds:books", trainable_config(data={"tfds_dir": str(tmp_path)}))
