"""The manual's examples, with tiny models in place of the hub's."""

import ast
import itertools
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import kvlab
from kvlab.attention.base import VARIANTS
from kvlab.data import hub
from tests.cli.support import commands, run
from tests.support import TEXT, trainable_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALL = {"num_heads": 4, "mlp": "swiglu", "max_positions": 4096, "context": 64}


def blocks(page):
    """Yields each code block's language, its code, and whether it is quick enough to run."""
    too_slow = page.parent.name == "results" or page.stem in ("pods", "tutorial")
    pattern = r"(?ms)^(<!-- only parsed[^\n]*\n)?```(sh|python)\n(.*?)^```"
    for block in re.finditer(pattern, page.read_text()):
        yield block[2], block[3], not (block[1] or too_slow)


def kvlab_commands(script):
    lines = re.findall(
        r"(?m)(?:^|&& |srun |bin/)(kvlab [^'\n]*(?:'.*'.*)?)", script.replace("\\\n", " ")
    )
    return [shlex.split(line, comments=True) for line in lines]


def test_every_flag_in_the_manual_and_the_help_exists():
    known = {
        name: {flag for x in y.params for flag in x.opts + x.secondary_opts}
        for name, y in commands()
    }
    scripts = [code for page in PAGES for kind, code, _ in blocks(page) if kind == "sh"]
    scripts += [command.help.partition("Example: ")[2] for _, command in commands()]
    lines = [words for script in scripts for words in kvlab_commands(script)]
    assert len(lines) > 30
    for words in lines:
        flags = known[" ".join(words[: 3 if words[1] == "eval" else 2])]
        assert {word for word in words if word.startswith("--")} <= flags, words


def test_every_python_example_parses():
    for page in PAGES:
        for code in (code for kind, code, _ in blocks(page) if kind == "python"):
            ast.parse(code, str(page))


def test_every_benchmark_in_the_manual_exists_and_has_its_flags():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"python -m (benchmarks(?:\.\w+)+)([^`\n]*)", text)
    assert len(lines) > 15
    for module, arguments in lines:
        source = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text()
        for flag in re.findall(r"--[\w-]+", arguments):
            assert flag in source, f"{module}: {flag}"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kvlab.export(kvlab.build(trainable_config(**SMALL)), folder / "dense")
    moe = {"num_experts": 16, "top_k": 2, "width": 16}
    kvlab.export(kvlab.build(trainable_config(**SMALL, moe=moe)), folder / "mixture")
    return folder


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("corpus/a.txt", "text/a.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(TEXT)
    Path("speech.txt").write_text(TEXT[:3500])  # a document must fit the stand-in's context
    Path("prompts.txt").write_text("One\nTwo\n")
    Path("gsm8k.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}))


def shortened(words):
    limits = {"--steps": "4", "--seeds": "1", "--samples": "1", "--lengths": "256"}
    words = [limits.get(flag, word) for flag, word in zip(["", *words], words, strict=False)]
    if words[1] == "compare" or words[1:3] == ["train", "tiny"]:
        words += ["--steps", "4"] * ("--steps" not in words)
        words += ["--set", "num_layers=1", "--set", "train.val_tokens=256"]
        words += ["--variants", "mha"] * ("--variants" not in words and words[1] == "compare")
        words += ["--data", "corpus/"] * ("--data" not in words)
    words += ["--calibration-tokens", "1024"] * (words[1] == "compress")
    return words[1:]


@pytest.mark.examples
@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    "page", [x for x in PAGES if any(runs for *_, runs in blocks(x))], ids=lambda x: x.stem
)
def test_a_page_runs(page, stand_ins, monkeypatch, capsys):
    stand_in = stand_ins / ("mixture" if page.stem == "experts" else "dense")
    monkeypatch.setattr(hub, "download", lambda *_: stand_in)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(VARIANTS, "tied", None)  # so that whatever was there comes back
    del VARIANTS["tied"]  # the manual's example has the name of the tests' own plugin
    names = {"kvlab": kvlab, "model": kvlab.load("MODEL"), "prompts": ["One", "Two"]}
    names["tokens"] = np.ones((1, 4), int)
    for kind, code, _ in filter(lambda block: block[2], blocks(page)):
        if kind == "python":
            Path("mine.py").write_text(code)
            runpy.run_path("mine.py", names, "mine")
        for words in kvlab_commands(code) if kind == "sh" else ():
            for flag, word in itertools.pairwise(words):
                if flag == "--model" and word.startswith("runs/") and not Path(word).exists():
                    kvlab.save(names["model"], word)
            run(capsys, *shortened(words))
