import hashlib
import json
import shutil
import tracemalloc

import numpy as np
import pytest

import kvlab
from kvlab.data import token_files
from kvlab.data.corpus import load_corpus
from kvlab.data.sources import find_source
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.io import text_files
from kvlab.io.files import cache_folder
from tests.data.tokenizer_cases import BOS, EOS, write_tokenizer
from tests.support import TEXT, assert_same_arrays, trainable_config, write_word_tokenizer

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


def open_files(tmp_path, tokenizer, data_hash=None):
    source = find_source(tmp_path / "data.jsonl", CONFIG.data)
    return token_files.open_token_files(source, tokenizer, CONFIG.data, data_hash)


def write_documents(tmp_path, text):
    (tmp_path / "data.jsonl").write_text((json.dumps({"text": text}) + "\n") * 200)


def first_document(files):
    return files.train.tokens[: files.train.ends[0]].tolist()


def cache_in_format_1(tmp_path, tokenizer, name="data.jsonl"):
    """Returns the fingerprint. The folder's name is worked out as format 1 did."""
    path, data = tmp_path / name, CONFIG.data
    settings = [1, tokenizer.to_dict(), data.text_field, data.split, data.val_share]
    status = repr((path.resolve(), path.stat().st_size, path.stat().st_mtime_ns))
    key = hashlib.sha256((json.dumps(settings) + status).encode()).hexdigest()[:24]
    (folder := cache_folder() / "tokens" / key).parent.mkdir(exist_ok=True)
    token_files._tokenise(find_source(path, data), tokenizer, data.val_share, folder, version=1)
    return json.loads((folder / "corpus.json").read_text())["fingerprint"]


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


def test_a_sound_cache_of_format_1_is_kept(tmp_path, monkeypatch, caplog):
    tokenizer = write_tokenizer(tmp_path)
    write_documents(tmp_path, "ok")
    fingerprint = cache_in_format_1(tmp_path, tokenizer)
    monkeypatch.setattr(token_files, "_tokenise", None)
    assert open_files(tmp_path, tokenizer, fingerprint[:16]).fingerprint == fingerprint
    assert not caplog.text


def test_a_cache_with_doubled_tokens_is_corrected_with_a_warning(tmp_path, caplog):
    tokenizer = write_tokenizer(tmp_path, "gpt2")
    write_documents(tmp_path, "<s>ok</s>")
    cache_in_format_1(tmp_path, tokenizer)
    for _ in range(2):
        assert len(first_document(open_files(tmp_path, tokenizer))) == 3
    assert caplog.text.count("doubled BOS") == 1


@pytest.mark.parametrize("cached", [True, False])
def test_a_run_begun_on_doubled_tokens_keeps_them_with_a_warning(tmp_path, caplog, cached):
    tokenizer = write_tokenizer(tmp_path, "gpt2")
    write_documents(tmp_path, "<s>ok</s>")
    data_hash, ok = cache_in_format_1(tmp_path, tokenizer)[:16], tokenizer.backend.token_to_id("ok")
    if not cached:
        shutil.rmtree(cache_folder() / "tokens")
    assert first_document(open_files(tmp_path, tokenizer, data_hash)) == [BOS, BOS, ok, EOS, EOS]
    assert "keeps those tokens" in caplog.text
    assert first_document(open_files(tmp_path, tokenizer, "another run")) == [BOS, ok, EOS]


@pytest.mark.parametrize("cached", [True, False])
def test_a_run_begun_on_a_padded_csv_file_keeps_its_spaces(tmp_path, cached):
    (tmp_path / "a.csv").write_text("id, text\n" + "0, hi\n" * 200)
    tokenizer, source = load_tokenizer("bytes"), find_source(tmp_path / "a.csv", CONFIG.data)
    data_hash = cache_in_format_1(tmp_path, tokenizer, "a.csv")[:16]
    if not cached:
        shutil.rmtree(cache_folder() / "tokens")
    for begun_on, text in [(data_hash, b" hi"), (None, b"hi")]:
        files = token_files.open_token_files(source, tokenizer, CONFIG.data, begun_on)
        assert first_document(files) == [*text, 256]


def test_fit_resumes_a_run_begun_on_doubled_tokens(tmp_path, monkeypatch, caplog):
    tokenizer = write_tokenizer(tmp_path / "words", "gpt2")
    write_documents(tmp_path, "<s>the ok</s>")
    cache_in_format_1(tmp_path, tokenizer)

    def fit():
        options = {"tokenizer": str(tmp_path / "words"), "out": tmp_path / "run", "progress": False}
        return kvlab.fit(CONFIG, tmp_path / "data.jsonl", **options)

    with monkeypatch.context() as patch:
        patch.setattr(token_files, "_bring_up_to_date", lambda *_: None)
        whole = fit()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    assert_same_arrays(fit().model, whole.model)
    assert "keeps those tokens" in caplog.text
