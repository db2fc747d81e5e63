import itertools
import json

import numpy as np
import pytest

import kvlab
from kvlab.data.corpus import PackedRows, load_corpus
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import tokenizer_from_dict
from tests.support import trainable_config, write_word_tokenizer


@pytest.fixture
def corpus(tmp_path):
    records = (json.dumps({"text": f"<{n:03}> some words"}) for n in range(100))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    return load_corpus(tmp_path, trainable_config())


def test_packing_by_hand():
    rows = PackedRows(np.arange(1, 8), ends=np.array([3, 7]), context=4)
    first, second = rows[0], rows[1]
    assert len(rows) == 2
    assert (first.tokens.tolist(), first.segment_ids.tolist()) == ([1, 2, 3, 4], [1, 1, 1, 2])
    assert first.targets[first.scored].tolist() == [2, 3, 5]
    assert second.segment_ids.tolist() == [1, 1, 1, 0]
    assert second.targets[second.scored].tolist() == [6, 7]


def test_whole_documents_are_held_out(corpus):
    train, held_out = (corpus.tokenizer.decode(x.tokens) for x in (corpus.train, corpus.validation))
    places = [(f"<{n:03}>" in train, f"<{n:03}>" in held_out) for n in range(100)]
    assert (places.count((True, False)), places.count((False, True))) == (95, 5)


def test_batches_depend_on_the_seed_and_the_step_alone(corpus):
    sixth = next(itertools.islice(corpus.train_batches(4, seed=0), 5, None))
    np.testing.assert_array_equal(next(corpus.train_batches(4, seed=0, start=5)), sixth)
    assert (next(corpus.train_batches(4, seed=1, start=5)).tokens != sixth.tokens).any()


def test_an_epoch_holds_each_row_once(corpus):
    epoch = next(corpus.train_batches(len(corpus.train), seed=0)).tokens.tolist()
    in_order = [corpus.train[row].tokens.tolist() for row in range(len(corpus.train))]
    assert epoch != in_order
    assert sorted(epoch) == sorted(in_order)


def test_resuming_at_step_a_million_reads_one_batch(corpus, monkeypatch):
    reads, read = [], PackedRows.__getitem__
    monkeypatch.setattr(PackedRows, "__getitem__", lambda *a: reads.append(a) or read(*a))
    next(corpus.train_batches(4, seed=0, start=1_000_000))
    assert len(reads) == 4


def test_too_little_text_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("too short")
    with pytest.raises(kvlab.KvlabError, match="only 10 tokens"):
        load_corpus(tmp_path, trainable_config())


def test_a_hugging_face_tokenizer_ignores_its_stored_truncation(tmp_path):
    write_word_tokenizer(tmp_path, ["<end>", "red", "green"])
    tokenizer = tokenizer_from_dict(load_tokenizer(str(tmp_path)).to_dict())
    assert tokenizer.encode("red green green red").tolist() == [1, 2, 2, 1]
    assert (tokenizer.decode([2, 1]), tokenizer.eos_id) == ("green red", 0)


def test_a_file_that_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(kvlab.KvlabError, match="not a Hugging Face tokenizer"):
        load_tokenizer(str(tmp_path))
