import json
import tracemalloc

import numpy as np
import pytest

import kvlab
from kvlab.data.corpus import load_corpus
from kvlab.data.sources import find_source
from kvlab.data.token_cache import cached_tokens
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.io import text_files
from tests.data.tokenizer_cases import BOS, EOS, write_tokenizer
from tests.support import TEXT, trainable_config, write_word_tokenizer

CONFIG = trainable_config()


def all_tokens(corpus):
    return np.concatenate([corpus.train.tokens, corpus.validation.tokens])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_blocks_split_no_word_character_or_line_ending(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 37)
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
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 1 << 16)
    # With several threads, the peak would depend on how many batches happen to end together.
    monkeypatch.setattr("kvlab.data.encoding._MAX_THREADS", 1)
    peaks = []
    for copies in (300, 3000):  # enough batches for the first run to meet the worst case too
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


def open_files(tmp_path, tokenizer):
    source = find_source(tmp_path / "data.jsonl", CONFIG.data)
    return cached_tokens(source, tokenizer, CONFIG.data)


def write_documents(tmp_path, text):
    (tmp_path / "data.jsonl").write_text((json.dumps({"text": text}) + "\n") * 200)


def first_document(files):
    return files.train.tokens[: files.train.ends[0]].tolist()


@pytest.mark.parametrize("adds", ["<s> $", "<s> $ </s>"])
@pytest.mark.parametrize("text", ["ok", "<s>ok", "ok</s>", "<s>ok</s>", "<s>ok</s>\n"])
def test_a_document_has_one_bos_and_one_eos(tmp_path, adds, text):
    tokenizer = write_tokenizer(tmp_path, "gpt2", adds)
    write_documents(tmp_path, text)
    expected = [BOS, tokenizer.backend.token_to_id("ok"), EOS]
    expected += [tokenizer.backend.token_to_id("Ċ")] * text.endswith("\n")
    assert first_document(open_files(tmp_path, tokenizer)) == expected


def test_a_large_file_has_the_tokens_of_its_whole_text(tmp_path):
    tokenizer, text = write_tokenizer(tmp_path, adds="<s> $ </s>"), "the ok " * 160_000
    (tmp_path / "text.txt").write_text(text)
    corpus = load_corpus(tmp_path / "text.txt", CONFIG, tokenizer)
    assert all_tokens(corpus).tolist() == tokenizer.backend.encode(text).ids
