"""Tables and progress stay readable in a log."""

import pytest

from kvlab.cli.output import print_table
from kvlab.report import progress

HEADINGS = ("Data", "Policy", "Budget", "Pass@1", "95% interval", "Rows", "Peak cache", "Tok/s")
NUMBERS = ("streaming", "3,000", "39.1%", "30.2-48.9", "1,319", "16,384", "1,234")


def printed(capsys, monkeypatch, headings, rows, width=80):
    monkeypatch.setenv("COLUMNS", str(width))
    print_table(headings, rows)
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("width", [20, 80, 200])
@pytest.mark.parametrize("length", [0, 1, 4, 8, 16, 40, 120])
def test_no_name_or_number_is_split(capsys, monkeypatch, length, width):
    name = f":smile:[b]{'x' * length}.jsonl"
    lines = printed(capsys, monkeypatch, HEADINGS, [(name, *NUMBERS)] * 2, width)
    assert sum(tuple(line.split()[-7:]) == NUMBERS for line in lines) == 2
    assert any(name in line for line in lines)
    assert all(len(line) <= max(width, 80) for line in lines if line != f"{name}:")


def test_columns_line_up_and_a_sentence_wraps(capsys, monkeypatch):
    rows = [("雨", "1.5 ± 0.1", "it runs on the host alone"), ("abc", "12", "no")]
    assert printed(capsys, monkeypatch, ("Name", "Mean loss", "Why"), rows, 32) == [
        "Name  Mean loss  Why",
        "--------------------------------",
        "雨    1.5 ± 0.1  it runs on the",
        "                 host alone",
        "abc          12  no",
        "",
    ]


def test_progress_reaches_a_pipe_every_ten_seconds(capsys, monkeypatch):
    second = 0
    monkeypatch.setattr(progress, "monotonic", lambda: second)
    with progress.progress_bar(":smile:", 25, show=True) as update:
        for second in range(1, 26):
            update(second, "[b]loss" if second == 3 else None)
    counts = ["1/25", "3/25: [b]loss", "13/25", "23/25", "25/25"]
    assert capsys.readouterr() == ("", "".join(f":smile: {x}\n" for x in counts))


def test_a_notebook_without_widgets_gets_lines_of_progress(capsys, monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as IPython's kernel sets it
    monkeypatch.setattr(progress, "find_spec", lambda name: None)
    with progress.progress_bar("Reading", 7, show=True) as update:
        update(7)
    assert capsys.readouterr() == ("", "Reading 7/7\n")


def test_progress_can_be_hidden_or_lack_a_total(capsys):
    for show in (False, True):
        with progress.progress_bar("Reading", None, show) as update:
            update(7)
    assert capsys.readouterr().err == "Reading 7\n"
