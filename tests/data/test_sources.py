import gzip
import json

import pytest

import kvlab
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source


def read_documents(data, text_field):
    return ["".join(x) for x in find_source(data, DataConfig(text_field=text_field)).documents()]


def test_a_folder_gives_its_files_and_records_in_order(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.txt").write_text("first")
    (tmp_path / "b.jsonl").write_text('{"text": "second"}\n\n{"text": " "}\n{"text": "third"}\n')
    (tmp_path / "deep" / "c.json.gz").write_bytes(gzip.compress(b'[{"text": "fourth"}]'))
    (tmp_path / ".hidden").write_text("left out")
    assert read_documents(tmp_path, "text") == ["first", "second", "third", "fourth"]
    assert read_documents(f"{tmp_path}/*.txt", "text") == ["first"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_from_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("naïve\r\ncafé\r\n".encode(encoding))
    assert read_documents(tmp_path, "text") == ["naïve\ncafé\n"]


def test_a_line_separator_inside_a_record_does_not_end_it(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"body": "a\u2028b"}, ensure_ascii=False), "utf-8")
    assert read_documents(tmp_path, "body") == ["a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "Found no text"),
        ("a.txt", b"caf\xc3\xa9\ncaf\xe9", "line 2: not UTF-8"),
        ("a.bin", b"a\0b", "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "Cannot read"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "no field 'text' among .'body'.*data.text_field"),
        ("a.jsonl", b'{"text": null}', "must be text"),
        ("a.jsonl", b'"a"', "expected an object"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kvlab.KvlabError, match=message):
        read_documents(tmp_path / name, "text")


def test_missing_data_is_named(tmp_path):
    with pytest.raises(kvlab.KvlabError, match=r"Found no files at .*absent"):
        read_documents(tmp_path / "absent", "text")


def test_several_locations_are_read_in_the_order_given(tmp_path):
    (tmp_path / "a.txt").write_text("first")
    (tmp_path / "b.jsonl").write_text('{"text": "second"}\n{"text": "third"}')
    both = [tmp_path / "b.jsonl", str(tmp_path / "a.txt")]
    assert read_documents(both, "text") == ["second", "third", "first"]
    assert find_source(both, DataConfig()).files == [tmp_path / "b.jsonl", tmp_path / "a.txt"]
    assert find_source(both[1:], DataConfig()).name == both[1]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("absent", "Found no files at absent"),
        ("blank.txt", "Found no text in blank.txt"),
        ("other.jsonl", "no field 'text'"),
        ("generated:mqar", "as their only data"),
        ("gs://bucket/text", "is a URL"),
        (7, "a list of paths"),
    ],
)
def test_every_location_is_checked_before_any_is_used(tmp_path, monkeypatch, second, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.txt": "first", "blank.txt": " ", "other.jsonl": '{"body": "b"}'}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(kvlab.KvlabError, match=message):
        find_source(["a.txt", second], DataConfig())


def test_the_default_is_the_standard_library():
    documents = read_documents(None, "text")
    assert any("class ArgumentParser(" in document for document in documents)
    assert not any("class KvlabError(" in document for document in documents)
