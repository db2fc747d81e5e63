"""Files as people save them give the clean file's result, in every reader."""

import csv
import gzip
import io
import json

import pytest

import kvlab
from kvlab.cli.inputs import read_prompts
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source
from kvlab.io import text_files
from kvlab.problems.layouts import Layout
from kvlab.problems.reading import ProblemSet, read_problems, read_responses

TEXTS = ["Zoë’s café; 2, or “3”?", 'Two\nlines, "quoted"']  # noqa: RUF001
READERS = {
    "text": lambda path, encoding="utf-8": [
        "".join(x) for x in find_source(path, DataConfig(encoding=encoding)).documents()
    ],
    "prompt": lambda path, encoding="utf-8": read_prompts(prompts=path, encoding=encoding),
    "response": lambda path, encoding="utf-8": read_responses(
        path, [ProblemSet("", TEXTS, 2, "")], None, encoding
    )[0],
    "question": lambda path, encoding="utf-8": [
        x.prompt for x in read_problems(path, "test", None, 0, "", Layout(encoding=encoding))
    ],
}


def table(field, delimiter=","):
    text = io.StringIO()
    rows = [(field, "answer"), *((x, 1) for x in TEXTS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def records(field):
    return [json.dumps({field: x, "answer": 1}, ensure_ascii=False) for x in TEXTS]


def pretty(text):
    return json.dumps(json.loads(text), indent=2, ensure_ascii=False)


LAYOUTS = {
    "plain.jsonl": lambda field: "\n".join(records(field)),
    "blank-rows.jsonl": lambda field: "\n" + "\n \n".join(records(field)) + "\n\n",
    "array.jsonl": lambda field: "\n[\n" + ",\n".join(records(field)) + "]",
    "one-line.json": lambda field: f"[{','.join(records(field))}]",
    "pretty-objects.json": lambda field: "\n".join(pretty(x) for x in records(field)),
    "pretty-array.json": lambda field: pretty(f"[{','.join(records(field))}]"),
    "wrapped.json": lambda field: pretty(f'{{"v": [1], "data": [{",".join(records(field))}]}}'),
    "other-case.jsonl": lambda field: "\n".join(records(f" {field.upper()} ")),
    "plain.csv": table,
    "semicolons.CSV": lambda field: table(field.title(), ";"),
    "tabs.csv": lambda field: table(field, "\t"),
    "tabs.tsv": lambda field: table(field, "\t"),
    "blank-rows.csv": lambda field: "\n" + table(field).replace(",1\n", ",1\n,\n\n"),
    "title.csv": lambda field: "Export, of; May\n\n" + table(field, ";"),
    "title-like-a-field.csv": lambda field: f"{field},\n" + table(field),
    "separator-line.csv": lambda field: "sep=;\n" + table(field, ";"),
}
ENCODINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("field", READERS)
def test_every_layout_in_every_encoding(tmp_path, field, layout):
    for name, encode in ENCODINGS.items():
        path = tmp_path / (layout + ".gz" * (name == "gzip"))
        path.write_bytes(encode(LAYOUTS[layout](field)))
        assert READERS[field](path, name if name == "windows-1252" else "utf-8") == TEXTS, name


@pytest.mark.parametrize("encoding", [x for x in ENCODINGS if x != "windows-1252"])
def test_a_config(tmp_path, encoding):
    text = "# café\nPreset: tiny\n\nNum Layers: 2\ntrain:\n  learning-rate: 1e-3\n"
    (tmp_path / "a.yaml").write_bytes(ENCODINGS[encoding](text))
    expected = kvlab.preset("tiny", num_layers=2, train={"learning_rate": 0.001})
    assert kvlab.read_config(tmp_path / "a.yaml") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", range(13, 18))
def test_the_first_accent_may_stand_anywhere_in_a_later_block(
    tmp_path, monkeypatch, encoding, before
):
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 8)
    text = "a" * before + "€ and é\n"
    (tmp_path / "a.txt").write_text(text, encoding)
    assert text_files.read_text(tmp_path / "a.txt", encoding=encoding) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Kdo řekl čtyři?", "cp1250"),
        ("Café", "Windows-1252"),
        ("四です", "shift_jis"),
        ("four", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("field", ["text", "prompt"])
def test_an_encoding_is_named_and_never_guessed(tmp_path, field, text, encoding):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    with pytest.raises(kvlab.KvlabError, match=r"a.txt.* not UTF-8 text.*--encoding cp1252"):
        READERS[field](path)
    assert READERS[field](path, encoding) == [text]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        path.write_text(text, marked)
        assert READERS[field](path, encoding) == [text]


@pytest.mark.parametrize("encoding", ["czech", "zip", "rot13", "", "undefined"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(kvlab.KvlabError, match="Unknown encoding"):
        READERS["text"](tmp_path / "a.txt", encoding)


def test_a_config_is_told_the_only_remedy_that_it_has(tmp_path):
    (tmp_path / "a.yaml").write_text("preset: tiny\n# café", "cp1252")
    with pytest.raises(kvlab.KvlabError, match=r"line 2: not UTF-8 text. Save it as UTF-8.$"):
        kvlab.read_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\n\xcf\xf0\xe8\xe2\xe5\xf2", "line 2: not UTF-8"),
        ("text\né\n".encode("cp1252") + "é".encode(), "line 2: not UTF-8"),
        (b"Title\ntext,Text\na,b", "line 3: two fields are named 'text'"),
        (b"Title\ntext,id\na,1\nb,c,2", "line 4: the row and the header differ"),
        (b'text\n"open', "line 2: unexpected end"),
        (b"body;id\na;1", r"no field 'text' among \['body', 'id'\]"),
    ],
    ids=range(6),
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(kvlab.KvlabError, match=f"a.csv.*{message}"):
        READERS["text"](tmp_path / "a.csv")


def test_a_prompt_keeps_its_trailing_space_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("one\n\ntwo \n")
    assert READERS["prompt"](tmp_path / "a.txt") == ["one", "two "]
    assert "1 of its prompts, first number 2" in caplog.text


def test_a_field_may_be_far_longer_than_the_csv_modules_default(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "word " * 500_000)
    assert READERS["text"](tmp_path / "a.csv") == ["word " * 500_000]


@pytest.mark.parametrize("answer", ["2,5", "1.080", "-1.080,5", "1 080,5"])
def test_a_continental_number_is_not_guessed(tmp_path, answer):
    path = tmp_path / "a.csv"
    path.write_text(f"question;answer\na;0.125\nb;{answer}\n")
    assert read_problems(path, "test", 1, 0, "")[0].gold == "0.125"
    with pytest.raises(kvlab.KvlabError, match=r"line 3: .* decimal comma"):
        read_problems(path, "test", None, 0, "")


def test_a_row_of_totals_is_not_scored(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\na,1\nTotal,1\n")
    with pytest.raises(kvlab.KvlabError, match=r"line 3: .* total"):
        read_problems(tmp_path / "a.csv", "test", None, 0, "")
