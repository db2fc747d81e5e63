"""Records are read as they were written, and stray quotes never join rows silently."""

import csv
import io
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvlab
from kvlab.io import text_files
from kvlab.io.records import read_field, read_rows

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def texts(path, content=None):
    if content is not None:
        path.write_text(content)
    return list(read_field(path, "text", ""))


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ('1|"Open\n2|a disk of 5"\n', 3),
        ('1|"Open\n\n2|between\n3|a disk of 5"\n4|after\n', 5),
        ('"1|one\n2"|two\n', 3),
        ('"Who said hi?|Bob\nHow long is 5"|3\n', 3),
        ('"Who said hi?| Bob\nHow long is 5"| 3\n', 3),
        ('1|"a b\n2| c d\n3|e f"', 4),
        ('1|"a b\n2|c d|\n3|e f"', 4),
        ('1|"Hi, she said\n2|c, d"\n', 3),
        ('1|"a\n2\n3|b"\n', 4),
        ('1|"a\n2|""\n3|b"\n', 4),
        ('1|"a\n2|b"\n3|"one\ncell"\n', 3),
    ],
)
@pytest.mark.parametrize("delimiter", ",;")
def test_rows_that_stray_quotes_may_join_are_refused(tmp_path, delimiter, rows, last):
    rows = rows.replace("|", delimiter)
    with pytest.raises(kvlab.KvlabError, match=f"lines 2 to {last}: quotation marks join"):
        texts(tmp_path / "a.csv", f"id{delimiter}text\n{rows}")
    joined = [x[1] for x in csv.reader(io.StringIO(rows), delimiter=delimiter)]
    assert texts(tmp_path / "a.csv", f'"id"{delimiter}"text"\n{rows}') == joined  # the remedy


def test_stray_quotes_are_refused_in_a_file_from_windows(tmp_path):
    with pytest.raises(kvlab.KvlabError, match="lines 2 to 3: quotation marks join"):
        texts(tmp_path / "a.csv", 'id,text\r\n1,"a\r\n2,b"\r\n')


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(("ending", "others"), [("\r\n", []), ("\n", 3 * ["a\nb"])])
def test_the_rest_of_a_written_file_settles_a_doubt(tmp_path, delimiter, ending, others):
    cells = [f"Add them.\n#### 1{delimiter}080", *others]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator=ending)
        writer.writerows([("id", "text"), *enumerate(cells)])
    assert texts(tmp_path / "a.csv") == cells


def test_stray_quotes_do_not_merge_tab_separated_rows(tmp_path):
    rows = ['"Open', "between", 'a disk of 5"', "after"]
    content = "id\ttext\n" + "".join(f"{n}\t{x}\n" for n, x in enumerate(rows))
    assert texts(tmp_path / "a.tsv", content) == rows
    code = "def f():\n\treturn 1"
    assert texts(tmp_path / "a.tsv", f'id\ttext\n1\t"{code}"\n') == [code]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_quotes_that_join_lines_of_one_column_are_followed_with_one_warning(tmp_path, caplog, name):
    found = texts(tmp_path / name, 'text\n"Open\na disk of 5"\nplain\n"two\nlines"\n')
    assert found == ["Open\na disk of 5", "plain", "two\nlines"]
    assert caplog.text.count("quotation marks join") == caplog.text.count("lines 2 to 3") == 1


def test_an_unclosed_quote_names_the_line_where_it_opens(tmp_path):
    with pytest.raises(kvlab.KvlabError, match="lines 2 to 4: unexpected end"):
        texts(tmp_path / "a.tsv", 'id\ttext\n1\t"Open\n2\tb\n3\tc\n')


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"text"\n"Open\nshut"\n', ["Open\nshut"]),
        ('text\r\n"Open\nshut"\r\n', ["Open\nshut"]),
        ('text,n\n"Given x, find y\nin metres",3\n', ["Given x, find y\nin metres"]),
        ('id,text\n1,"Dear Al,\nyours, Bo"\n', ["Dear Al,\nyours, Bo"]),
        ('id,text\n1,"f(a,b)\npass\ng(a,b)"\n', ["f(a,b)\npass\ng(a,b)"]),
        ('id,text\n1,"He said ""x""\n2,c"\n', ['He said "x"\n2,c']),
        ('id,text\n1,"Hello, you\nworld"\n', ["Hello, you\nworld"]),
        ('id,text\n1, "Add 1 and 2"\n2, "a, b" \n', ["Add 1 and 2", "a, b"]),
        ('id, text,n\n1, "a, b", "3"\n', ["a, b"]),
        ('id, text\n1, "a\n b"\n2, "Hi" she said\n', ["a\n b", ' "Hi" she said']),
        ('id, text\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("id,text\n1, a\n", [" a"]),
        ('id\ttext\n1\ta 5" disk\n2\ta 3" disk\n', ['a 5" disk', 'a 3" disk']),
    ],
)
def test_quotes_that_are_not_in_doubt_are_read_quietly(tmp_path, caplog, content, expected):
    assert texts(tmp_path / "a.csv", content) == expected
    assert not caplog.text


@quick
@given(
    st.lists(st.sampled_from(["a", "b c", '"a', 'a"', '"', 'a"b']), min_size=2, max_size=6),
    st.sampled_from("\t,"),
)
def test_rows_typed_without_quoting_are_never_joined_silently(tmp_path_factory, cells, delimiter):
    rows = "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells))
    try:
        found = texts(tmp_path_factory.getbasetemp() / "a.csv", f"id{delimiter}text\n{rows}")
    except kvlab.KvlabError:
        assert any(cell.startswith('"') for cell in cells)
    else:
        assert found == cells


@quick
@given(
    st.lists(st.lists(st.sampled_from([*'a,"\n\t ', ', "', '" ,'])), min_size=1, max_size=4),
    st.sampled_from("\t,"),
)
def test_whatever_the_csv_module_wrote_is_read_back(tmp_path_factory, pieces, delimiter):
    cells, path = ["".join(x) for x in pieces], tmp_path_factory.getbasetemp() / "a.csv"
    with path.open("w", newline="") as file:
        rows = [(x, n, x) for n, x in enumerate(cells)]
        csv.writer(file, delimiter=delimiter).writerows([("copy", "id", "text"), *rows])
    assert texts(path) == cells


def test_an_oversized_wrapper_is_told_to_keep_only_its_list(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["kvlab.io.records.json_rows"], "LONGEST_LINE", 100)
    with pytest.raises(kvlab.KvlabError, match="save only the list"):
        texts(tmp_path / "a.json", json.dumps({"data": [{"text": "a"}] * 20}, indent=2))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@quick
@given(st.lists(JSON, max_size=4), st.sampled_from([None, 2]), st.booleans(), st.integers(4, 40))
def test_json_reads_the_same_wherever_blocks_end(tmp_path_factory, values, indent, array, block):
    records, path = [{"text": x} for x in values], tmp_path_factory.getbasetemp() / "a.json"
    path.write_text(
        "\n".join(json.dumps(x, indent=indent) for x in ([records] if array else records))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK_CHARACTERS", block)
        assert [row for _, row in read_rows(path, ["text"])] == records


def test_one_pretty_printed_object_is_one_record(tmp_path):
    assert texts(tmp_path / "a.json", '{\n  "text": "a"\n}\n') == ["a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{\n  "text": "b",\n  oops\n}', "line 3: not JSON .*on line 5"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: not JSON .Expecting ','"),
        ('[{"text": "a"},\n', "line 2: not JSON"),
        ('{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: two fields are named 'text'"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', r"among \['train', 'test'\]"),
        ('{"turns": [{"text": "a"}]}\n{"turns": [{"text": "b"}]}', r"among \['turns'\]"),
    ],
    ids=range(6),
)
def test_wrong_json_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        texts(tmp_path / "a.json", content)
