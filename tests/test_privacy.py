"""Reports hold no folder or user name, and no control character reaches the terminal."""

import logging

import pytest

import kvlab
from kvlab.cli.table import table_lines
from kvlab.errors import printable
from kvlab.report import plots
from kvlab.report.exports import write_exports
from kvlab.report.progress import progress_bar
from kvlab.report.provenance import Provenance, shareable
from tests.cli.support import run

NAME, SHOWN = "a\x1b[2J\x9b\x07\r\u202eb", r"a\x1b[2J\x9b\x07\r\u202eb"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "Ada O'Neil, Jr").joinpath("my texts").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("HOME/my texts/a b.txt, HOME/c.txt", "a b.txt, c.txt"),
        ("HOME/model/ (weights 12ab)", "model/ (weights 12ab)"),
        ("~/my texts/*.txt", "*.txt"),
        ("HOME", "~"),
        ("--predictor '/scratch/ada/a b' --x=../../ada/y", "--predictor 'a b' --x=y"),
        ("learned:/scratch/ada/scorer+int8", "learned:scorer+int8"),
        ("gs://lab/ada/tokens", "tokens"),
        (r"C:\Users\ada\book.txt", "book.txt"),
        *[(x, x) for x in ("Qwen/Qwen3-8B", "runs/a/b", "/no_think", "1 / 2 in B/token", "/")],
    ],
)
def test_a_path_is_cut_to_its_last_name(home, text, shared):
    assert shareable(text.replace("HOME", str(home))) == shared


def test_no_file_of_a_report_names_a_folder(home, tmp_path):
    path, (figure, (ax,)) = str(home / "my texts" / "book"), plots.panels(1)
    provenance = Provenance(path, path, {"predictor": home / "scorer", "problems": [path]})
    ax.set_title(plots.plain(path))
    write_exports(tmp_path, provenance, [{"flags": [path]}], [["Set"], [path]], {"plot": figure})
    contents = [(tmp_path / x).read_bytes() for x in ("results.csv", "results.tex", "plot.pdf")]
    contents += [plots.page("page.html", provenance=provenance).encode(), ax.get_title().encode()]
    for content in contents:
        assert b"book" in content
        assert not any(x in content for x in (b"Neil", b"my texts", tmp_path.name.encode()))


def test_ordinary_text_is_printed_as_it_is():
    text = "né\t四\r\n👩\u200d🔬 \\x1b\n"
    assert printable(text) == text


def test_tables_and_progress_spell_out_control_characters(capsys):
    assert [*table_lines(["Set", "N"], [[NAME, "1"]], 80)][-1] == f"{SHOWN}  1"
    with progress_bar(NAME, 1, True) as show:
        show(1, NAME)
    assert capsys.readouterr().err == f"{SHOWN} 1/1: {SHOWN}\n"


@pytest.mark.parametrize("flags", [("--data", NAME), (NAME,), (f"--{NAME}",)])
def test_an_error_spells_out_control_characters(capsys, flags):
    error = run(capsys, "pca", "--model", "m", *flags, status=2).err
    assert r"a\x1b[2J" in error
    assert not {*"\x1b\x9b\x07\r"} & {*error}


def test_a_command_s_results_spell_out_control_characters(capsys, monkeypatch):
    from kvlab.eval.pca import Analysis

    monkeypatch.setattr(kvlab, "pca", lambda *_, out, **__: Analysis([], out))
    assert run(capsys, "pca", "--model", "m", "--out", NAME).out.endswith(f"{SHOWN}\n")


def test_errors_and_warnings_are_printable_in_python_too(caplog):
    assert str(kvlab.KvlabError(NAME)) == SHOWN
    logging.getLogger("kvlab").warning("%s is 100%% read.", NAME)
    assert caplog.messages == [f"{SHOWN} is 100% read."]
