"""Several locations as `data`, and `add_bos_token`, in the functions that read text."""

from dataclasses import replace

import pytest

import kvlab
from kvlab.data.corpus import Corpus
from kvlab.offload.traces import read_trace, write_trace
from tests.checkpoints.test_stored_formats import FORMAT_1
from tests.support import TEXT, random_model, trainable_config, write_word_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("training")]
CONFIG = trainable_config()


@pytest.fixture
def texts(tmp_path):
    """Two files. Their folder gives the same documents in the same order."""
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text(TEXT[:300])
    (folder / "b.txt").write_text(TEXT[-300:])
    return [folder / "a.txt", str(folder / "b.txt")]


def test_fit_reads_every_location(texts, tmp_path):
    both = kvlab.fit(CONFIG, texts, out=tmp_path / "run")
    assert both.val_loss == kvlab.fit(CONFIG, texts[0].parent).val_loss
    with pytest.raises(kvlab.KvlabError, match="data_hash"):
        kvlab.fit(CONFIG, texts[1:], out=tmp_path / "run")


def test_pca_reads_every_location(texts):
    model = random_model(CONFIG)
    both, folder, last = (kvlab.pca(model, data=x) for x in (texts, texts[0].parent, texts[1]))
    assert both == folder != last


@pytest.mark.parametrize(
    "function",
    [
        lambda data, out: kvlab.fit(CONFIG, data, out=out),
        lambda data, out: kvlab.compare("mha", preset=CONFIG, data=data, out=out),
        lambda data, out: kvlab.compress(random_model(CONFIG), data, cache_ratio=0.8, out=out),
        lambda data, out: kvlab.pca(random_model(CONFIG), data=data, out=out),
        lambda data, out: kvlab.train_routes(FORMAT_1 / "routes/mixture", data, out),
    ],
)
def test_one_missing_location_is_refused_before_any_work(texts, tmp_path, function):
    with pytest.raises(kvlab.KvlabError, match="no files at /no/such"):
        function(["/no/such", *texts], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_train_routes_joins_traces_and_refuses_a_mix_with_text(texts, tmp_path):
    model, first = FORMAT_1 / "routes/mixture", FORMAT_1 / "routes/trace.safetensors"
    trace = read_trace(first)
    write_trace(replace(trace, sequences=2 * trace.sequences), second := tmp_path / "2.safetensors")
    trained = kvlab.train_routes(model, [first, second], tmp_path / "out", epochs=1)
    assert trained.tokens == 3 * sum(len(x.tokens) for x in trace.sequences)
    with pytest.raises(kvlab.KvlabError, match="mixes route traces with text"):
        kvlab.train_routes(model, [first, *texts], tmp_path / "mixed")


def test_train_routes_records_a_damaged_trace_again(texts, tmp_path, capsys):
    def train():
        return kvlab.train_routes(FORMAT_1 / "routes/mixture", texts, out, max_tokens=48, epochs=1)

    out = tmp_path / "out"
    first = train()
    assert "Recording routes" in capsys.readouterr().err
    (out / "routes.safetensors").write_bytes(b"")
    assert train() == first


@pytest.mark.parametrize("pretrained", [False, True])
def test_fit_starts_each_document_with_bos_if_asked(tmp_path, monkeypatch, pretrained):
    write_word_tokenizer(tmp_path, ["<end>", "red", "<s>"], bos_token="<s>")
    (tmp_path / "red.jsonl").write_text('{"text": "red red"}\n' * 40)
    start = {"config": CONFIG}
    if pretrained:
        kvlab.save(random_model(CONFIG), tmp_path / "model")
        start = {"model": tmp_path / "model"}
    batches, seen = Corpus.train_batches, []

    def spy(corpus, *arguments):
        seen.extend(corpus.train.tokens[:5].tolist())
        return batches(corpus, *arguments)

    monkeypatch.setattr(Corpus, "train_batches", spy)
    run = kvlab.fit(**start, data=tmp_path / "red.jsonl", tokenizer=tmp_path, add_bos_token=True)
    assert seen == [2, 1, 1, 0, 2]
    assert run.model.tokenizer.encode("red").tolist() == [2, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: kvlab.fit(5),
        lambda: kvlab.fit("tiny", mesh=5),
        lambda: kvlab.fit("tiny", wandb=5),
        lambda: kvlab.fit(model=5, data="text.txt"),
        lambda: kvlab.plan(5, "v5e:2x2"),
        lambda: kvlab.plan("tiny", 5),
        lambda: kvlab.train_routes(5, "text.txt", "out"),
        lambda: kvlab.record_routes(5, "a"),
        lambda: kvlab.record_routes("model", 5),
        lambda: kvlab.replay_routes(5, 2),
    ],
)
def test_an_argument_of_a_wrong_type_is_refused(call):
    with pytest.raises(kvlab.KvlabError):
        call()
