"""What every command does with its flags, before any model runs."""

import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest

import kvlab
from kvlab.cli import flags as shared
from kvlab.errors import advice, command_flags
from tests.cli.support import commands, run

pytestmark = pytest.mark.usefixtures("workplace")

COMMANDS = dict(commands())
REPEATABLE = {
    "--calibration-data",
    "--data",
    "--set",
    "--plugin",
    "--prompt",
    "--stop",
    "--chat-template-arg",
}
SHARED = (*shared.LOADING, *shared.CACHE, *shared.DEVICES, *shared.PROMPTS, shared.EXPERT_DTYPE)
READ_BY_THE_COMMAND = {"json", "plugins", *(flag.name for flag in SHARED)} - {"cache_dtype"}
OWN = {"kvlab train": {"text_field", "split", "data_dir"}, "kvlab eval reasoning": {"config"}}
OWN |= {"kvlab read": {"document", "out"}, "kvlab chat": {"out"}}
FUNCTIONS = {"kvlab train": "fit", "kvlab read": "read_document"}
MODEL, OUT = ("--model", "m"), ("--out", "out")
WITH_DATA = {
    "kvlab compare": ("compare", ()),
    "kvlab train": ("fit", ("tiny",)),
    "kvlab tokenize": ("tokenize", OUT),
    "kvlab train-dynts": ("train_dynts", (*MODEL, *OUT)),
    "kvlab train-policy": ("train_policy", (*MODEL, *OUT)),
    "kvlab compress": ("compress", (*MODEL, *OUT, "--cache-ratio", 0.5)),
    "kvlab frontier": ("frontier", (*MODEL, *OUT)),
    "kvlab pca": ("pca", MODEL),
    "kvlab train-routes": ("train_routes", (*MODEL, *OUT)),
    "kvlab eval perplexity": ("perplexity", MODEL),
    "kvlab eval reasoning": ("reasoning", MODEL),
}


def flags_of(name):
    return {x for flag in COMMANDS[name].params for x in flag.opts if x.startswith("--")}


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs a command up to a library function, and returns the arguments that it was given."""

    def call(function, *arguments):
        signature, seen = inspect.signature(getattr(kvlab, function)), {}

        def stop(*positional, **named):
            bound = signature.bind(*positional, **named)
            bound.apply_defaults()
            seen.update(bound.arguments)
            raise kvlab.KvlabError("reached")

        with monkeypatch.context() as patch:
            patch.setattr(kvlab, "load", lambda *_, **__: "model")
            patch.setattr(kvlab, function, stop)
            assert "reached" in run(capsys, *arguments, status=2).err
        return seen

    return call


@pytest.mark.parametrize("name", COMMANDS)
def test_a_flag_given_twice_is_refused(name):
    repeatable = REPEATABLE | ({"--model"} if name == "kvlab pca" else set())
    for flag in COMMANDS[name].params:
        if (word := flag.opts[0]) in flags_of(name) - repeatable:
            twice = [word, *(flag.secondary_opts or [word])]
            twice = twice if flag.is_flag else [word, "1", f"{word}=2"]
            with pytest.raises(kvlab.KvlabError, match=f"{word}.* is given more than once"):
                COMMANDS[name].make_context(name, twice)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_flag_is_an_argument_of_its_function_with_the_same_default(name):
    function = getattr(kvlab, FUNCTIONS.get(name, name.split()[-1].replace("-", "_")))
    arguments = inspect.signature(function).parameters
    if name == "kvlab record-routes":  # whose other arguments go to `generate`
        arguments = {**inspect.signature(kvlab.generate).parameters, **arguments}
    for flag in COMMANDS[name].params:
        if flag.name not in arguments:
            assert flag.name in READ_BY_THE_COMMAND | OWN.get(name, set())
        elif None not in (flag.default, default := arguments[flag.name].default):
            assert flag.default == default or flag.name == "ratios", flag.name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_every_flag_under_a_heading(capsys, name):
    text = run(capsys, *name.split()[1:], "--help").out
    assert f"Example: {name} " in text
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", text, re.MULTILINE))
    listed = re.findall(r"^  (--[\w-]+)", "".join(sections.values()), re.MULTILINE)
    assert sorted(listed) == sorted({*flags_of(name), "--help"})
    assert "--json" in sections["Output"]
    assert "--budget" not in flags_of(name) or "  --budget" in sections["Cache"]


def test_version_is_the_installed_one(capsys):
    assert run(capsys, "--version").out == f"kvlab {importlib.metadata.version('kvlab')}\n"


def test_a_plugin_is_imported_before_a_cache_dtype_is_checked(capsys):
    flags = ("--cache-dtype", "mine", "--plugin", "absent")
    assert "Cannot import the plugin" in run(capsys, "chat", *MODEL, *flags, status=2).err


def test_a_value_that_looks_like_a_flag_is_not_counted(call):
    arguments = ("--prompt", "--seed", "--prompt", "b", "--seed", "010")
    seen = call("generate", "generate", *MODEL, *arguments)
    assert (seen["prompts"], seen["seed"]) == (["--seed", "b"], 10)


@pytest.mark.parametrize("name", [name for name in COMMANDS if "--data" in flags_of(name)])
def test_every_data_reaches_the_library(call, name):
    Path("b.txt").write_text("more text")
    function, rest = WITH_DATA[name]
    data = call(function, *name.split()[1:], *rest, "--data", "text.txt", "--data", "b.txt")["data"]
    assert [str(x) for x in getattr(data, "files", data)] == ["text.txt", "b.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval perplexity --model m --data /no/such --data text.txt", "no files at /no/such"),
        ("train tiny --data /no/such --data text.txt", "no files at /no/such"),
        ("train tiny --set train.steps=7 --set train.steps=9", "set twice"),
        ("train tiny --steps 7 --set train.steps=9", "set twice"),
        ("train tiny --text-field a --set data.text_field=b", "set twice"),
        ("train tiny --tokenizer a --set data.tokenizer=b", "set twice"),
        ("compress --model m --out o --cache-ratio .5 --steps 7 --set train.steps=9", "set twice"),
        ("train tiny --revision v2", "revision of the --model"),
        ("train tiny --set num_layers=10000000", "limit is 1,024"),
        ("train tiny --steps 10.000", "may mean 10 or 10000"),
        ("compare --seeds 10000000", "--seeds is 10000000"),
        ("generate --model m --policy h2o --budget 2147483648", "--budget is 2147483648"),
        ("eval reasoning --data d --budget 8,2147483648", "--budget is 2147483648"),
        ("eval reasoning --data d --budget " + "9" * 5000, "--budget takes numbers"),
        ("eval reasoning --data d --budget 4,096", "commas separate numbers"),
        ("eval reasoning --data d --policy h2o --policy rkv", "with commas between"),
        ("generate --model m --prompts gs://bucket/a.txt", "is a URL"),
        ("export --model m --out o --chat-template-arg thinking", "takes KEY=VALUE"),
        ("export --model m --out o --chat-template-arg thinking=no", "ambiguous"),
        ("export --model m --out o --chat-template-arg a=1 --chat-template-arg a=2", "set twice"),
    ],
    ids=lambda x: x[:50],
)
def test_a_mistake_is_named(capsys, arguments, message):
    assert message in run(capsys, *arguments.split(), status=2).err


@pytest.mark.parametrize("command", ["generate --prompt a", "export --out o", "pca"])
def test_loading_flags_reach_load(call, command):
    values = ["a=False", "b=3", "c=low", 'd="3"', "e=007", "f=[1]", "g=x=y"]
    template = [x for value in values for x in ("--chat-template-arg", value)]
    flags = ("--revision", "v2", "--no-add-bos-token", *template)
    seen = call("load", *command.split(), *MODEL, *flags)
    assert (seen["revision"], seen["add_bos_token"]) == ("v2", False)
    expected = {"a": False, "b": 3, "c": "low", "d": "3", "e": "007", "f": [1], "g": "x=y"}
    assert seen["chat_template_args"] == expected


def test_train_takes_a_revision_and_the_bos_flag(call):
    seen = call("fit", "train", "--model", "a/b", "--revision", "v2", "--add-bos-token")
    assert (seen["model"], seen["add_bos_token"]) == ("a/b@v2", True)


def test_a_file_of_flags_is_read_as_the_flags_are(call):
    text = "data: 2024-01-02\nlimit: 0100\ninstruction: no\nraw: yes\nTop-K: 5\nsamples: 3\nout:\n"
    Path("a.yaml").write_text(text + "policy: [h2o]\nbudget: [0100, 200]\n")
    seen = call("reasoning", "eval", "reasoning", "--config", "a.yaml", "--samples", 2)
    expected = {"data": ["2024-01-02"], "limit": 100, "instruction": "no", "raw": True, "top_k": 5}
    assert seen.items() >= (expected | {"samples": 2, "out": None}).items()
    assert [policy.budget for policy in seen["policy"]] == [100, 200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit: 2.7", "--limit"),
        ("limit: 1.000", "may mean 1 or 1000"),
        ("model: [a, b]", "model takes one value"),
        ("instruction: {answer}", "in quotes"),
        ("answer_marker: ####", "needs quotes"),
        ("plugin: a\nplugins: b", "set twice"),
        ("budget: [4,096]", "a comma splits"),
        ("budget: 2147483648", "the limit is"),
    ],
)
def test_a_wrong_file_of_flags_is_refused(capsys, text, message):
    Path("a.yaml").write_text(f"data: d\n{text}\n")
    assert message in run(capsys, "eval", "reasoning", "--config", "a.yaml", status=2).err


@pytest.mark.parametrize(
    ("name", "arguments", "advised"),
    [
        ("kvlab plan", "absent --topology v5e:2x2", set()),
        ("kvlab compare", "--preset absent", set()),
        ("kvlab train", "absent", {"--model"}),
        ("kvlab compare", "--data a.jsonl", {"--set"}),
        ("kvlab eval perplexity", "--model m --data a.jsonl", {"--text-field"}),
        ("kvlab compare", "--data tfds:absent", set()),
        ("kvlab train", "tiny --data tfds:absent", {"--data-dir"}),
    ],
)
def test_advice_names_only_flags_of_the_command(capsys, name, arguments, advised):
    Path("a.jsonl").write_text('{"body": "a"}')
    message = run(capsys, *name.split()[1:], *arguments.split(), status=2).err
    assert set(re.findall(r"--[\w-]+", re.sub("`.*`", "", message))) == advised <= flags_of(name)
    assert command_flags.get() is None


def test_a_run_without_a_checkpoint_gets_advice_that_suits_generate(capsys):
    Path("begun").mkdir()
    Path("begun/run.json").write_text("{}")
    message = run(capsys, "generate", "--model", "./begun", "--prompt", "a", status=2).err
    assert "run its training command again" in message
    assert set(re.findall(r"--[\w-]+", message)) <= flags_of("kvlab generate")


def test_running_out_of_memory_advises_the_commands_own_flags(capsys, monkeypatch):
    def exhaust(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED: 9 GB.\nDetails")

    monkeypatch.setattr(kvlab, "load", exhaust)
    message = run(capsys, "export", *MODEL, *OUT, status=2).err
    assert message.endswith("9 GB. Use shorter sequences, or use --dtype bfloat16.\n")


def test_running_out_of_vmem_advises_about_kernels(capsys, monkeypatch):
    def exhaust(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.")

    monkeypatch.setattr(kvlab, "devices", exhaust)
    message = run(capsys, "devices", status=2).err
    assert "KVLAB_KERNELS=xla" in message
    assert "shorter sequences" not in message


def test_a_python_caller_gets_all_advice():
    assert advice("use a --mesh", "wait") == "Use a --mesh, or wait."
