"""The command that measures a results page, on steps that take no time."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from benchmarks import pages
from benchmarks.common import public_texts
from benchmarks.common.steps import ROOT, Step
from kvlab.errors import KvlabError
from kvlab.io.files import digest
from tests.benchmarks.support import MARKS

pytestmark = MARKS
# Logs its run, fails if told to, and prints and copies the file that it is given.
SCRIPT = """
import os, shutil, sys
print(sys.argv[1], file=open("ran.txt", "a"), flush=True)
if os.path.exists(sys.argv[1] + ".fails"):
    sys.exit(3)
print(open(shutil.copy(sys.argv[2], sys.argv[1] + ".out")).read())
"""


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The output folder of the pages `one` and `two`, which share a step."""
    (tmp_path / "data/sotu").mkdir(parents=True)
    (tmp_path / "data/sotu/1990_george_bush_r.txt").write_text("An address")
    (tmp_path / "data/other.txt").write_text("Other data")
    speech = public_texts.TEXTS["speech.txt"]._replace(digest=digest(["An address"]))
    monkeypatch.setitem(public_texts.TEXTS, "speech.txt", speech)
    script = f"python -c {shlex.quote(SCRIPT)}"
    shared = Step("shared", f"{script} shared DATA/other.txt")
    own = Step("own", f"{script} own texts/speech.txt", {"figure.png": "own.out"})
    monkeypatch.setattr(pages, "PAGES", {"one": [shared, own], "two": [shared]})
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_a_page_resumes_after_a_failure_and_shares_its_steps(run, out):
    (out / "own.fails").touch()
    with pytest.raises(SystemExit, match="step own ended with status 3"):
        run("pages", "one --data data --out out")
    assert (out / "one.md").read_text().endswith("This step has not run yet.\n")
    (out / "own.fails").unlink()
    for page in ("one", "two", "one"):
        run("pages", f"{page} --data data --out out")
    assert (out / "ran.txt").read_text().split() == ["shared", "own", "own"]
    tables = re.findall(r"```text\n(.*)\n```", (out / "one.md").read_text())
    assert tables == ["Other data", "An address"]
    assert (out / "figure.png").read_text() == "An address"


def test_only_the_named_steps_run_and_a_changed_command_runs_again(run, out):
    run("pages", "one --data data --out out --only own")
    pages.PAGES["one"][1] = Step("own", pages.PAGES["one"][1].command + " --more")
    run("pages", "one --data data --out out --only own")
    assert (out / "ran.txt").read_text().split() == ["own", "own"]
    with pytest.raises(SystemExit, match=r"no step other\. Choose from shared, own"):
        run("pages", "one --data data --out out --only other")


def test_a_step_runs_again_when_one_that_it_reads_has_changed(run, out):
    shared, own = pages.PAGES["one"]
    for flag in ("", "", " --more"):
        first = replace(shared, command=shared.command + flag)
        pages.PAGES["one"] = [first, replace(own, reads=[first])]
        run("pages", "one --out out")
    assert (out / "ran.txt").read_text().split() == ["shared", "own"] * 2
    assert "device: cpu" in (out / "one.md").read_text()


def test_missing_or_different_data_is_refused_before_any_step(run, out, tmp_path):
    (address := tmp_path / "data/sotu/1990_george_bush_r.txt").write_text("Another address")
    with pytest.raises(SystemExit, match=r"speech\.txt differs"):
        run("pages", "one --data data --out out")
    address.unlink()
    with pytest.raises(SystemExit, match=r"is missing\. Copy .*datasets-sotu into data/sotu"):
        run("pages", "one --data data --out out")
    with pytest.raises(SystemExit, match=r"elsewhere/other\.txt is missing"):
        run("pages", "two --data elsewhere --out out")
    assert not (out / "ran.txt").exists()


def test_the_code_of_another_python_is_refused(tmp_path):
    (tmp_path / "cpython").mkdir()
    for name in public_texts.MODULES:
        (tmp_path / f"cpython/{name}.py").write_text("pass\n")
    with pytest.raises(KvlabError, match=r"code\.jsonl differs .* v3\.11\.7"):
        public_texts.build("code.jsonl", tmp_path, tmp_path)


def test_the_maths_is_150_problems_in_six_documents(tmp_path):
    (tmp_path / "math").mkdir()
    rows = (json.dumps({"question": f"Q{n}", "answer": f"A{n}"}) + "\n" for n in range(160))
    (tmp_path / "math/gsm8k_test.jsonl").write_text("".join(rows))
    documents = public_texts.TEXTS["maths.jsonl"].documents(tmp_path)
    assert [x.count("Question: ") for x in documents] == [25] * 6
    assert documents[-1].endswith("A148\n\nQuestion: Q149\nAnswer: A149")


def test_every_page_has_steps_with_texts_and_flags_that_exist():
    assert set(pages.PAGES) <= {x.stem for x in (ROOT / "docs/results").glob("*.md")}
    steps = [x for own in pages.PAGES.values() for x in own]
    assert len({x.name for x in steps}) == len({x.command for x in steps})
    for step in steps:
        assert set(re.findall(r"texts/(\S+)", step.command)) <= set(public_texts.TEXTS)
        assert all((ROOT / "docs" / name).exists() for name in step.figures)
        if module := re.match(r"python -m (\S+)", step.command):
            source = (ROOT / module[1].replace(".", "/")).with_suffix(".py").read_text()
            if module[1].endswith("expert_cache"):  # which has a flag for each task
                source += "translation summarisation"
            assert all(x in source for x in re.findall(r"--([\w-]+)", step.command)), step.name
