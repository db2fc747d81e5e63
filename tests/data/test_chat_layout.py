"""Chats under small templates that behave as well-known ones do. Trained text is in «»."""

import dataclasses
import itertools
import json

import pytest

import kvlab
from kvlab.configs.sections import DataConfig
from kvlab.data import chat
from kvlab.data.dialogues import encode_record, read_examples
from kvlab.data.sources import find_source
from tests.data.tokenizer_cases import write_tokenizer

# As Qwen3: thinking stays after the last question only, and the last turn always has the tags.
RECENT = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ m.role[0] }}:
{%- if m.role == 'assistant' and loop.index > ns.asked and (loop.last or m.reasoning_content) %}
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content + '' }}
{%- for x in m.tool_calls %}{{ x.function.name }}{{ x.function.arguments | tojson }}{% endfor %}</s>
{%- endfor %}{{ 'a:' if add_generation_prompt }}"""
# As Qwen3.5: the prompt opens the thinking, which every turn after the last question has.
OPENED = RECENT.replace("(loop.last or m.reasoning_content)", "true").replace("'a:'", "'a:<think>'")
# As gpt-oss: an answer hides earlier analysis, and the last turn has a token of its own at its end.
CHANNELS = """
{%- for m in messages %}{{ m.role[0] }}:
{%- set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}
{%- if 'thinking' in m and not answered and (loop.last or 'tool_calls' in m) %}
[{{ m.thinking + '' }}]{% endif %}
{%- if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}
{{ f.name }}{{ f.arguments | tojson }}<s>
{%- else %}{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<unk>' }}
{%- endif %}{% endfor %}{{ 'a:' if add_generation_prompt }}"""
# As R1: all thinking is cut, and a call needs null content and its arguments as JSON text.
CUT = """
{%- for m in messages %}{{ m.role[0] }}:
{%- if m.content is none %}
{%- for x in m.tool_calls %}{{ x.function.name + x.function.arguments }}{% endfor %}
{%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}</s>
{%- endfor %}{{ 'a:<think>' if add_generation_prompt }}"""
# As Mistral Nemo: the system text stands before a question that is the last message.
MOVED = """
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]
{%- else %}{{ m.content }}</s>{% endif %}{% endfor %}"""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), "gpt2")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(arguments, name="tide"):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


def tide(arguments=None, **fields):
    call = assistant(None, tool_calls=calls(arguments or {"port": "Wick"}), **fields)
    return [user("Tide?"), call, {"role": "tool", "content": "noon"}, assistant("At noon.")]


def shown(examples, tokenizer):
    def text(example):
        for trained, run in itertools.groupby(zip(*example, strict=True), lambda x: x[1]):
            piece = "".join(tokenizer.token_text(int(token)) for token, _ in run)
            yield f"«{piece}»" if trained else piece

    return ["".join(text(x)).replace("</s>", "$") for x in examples]


def laid_out(template, messages, tokenizer, **fields):
    tokenizer = dataclasses.replace(tokenizer, chat_template=template)
    return shown(encode_record({"messages": messages, **fields}, tokenizer), tokenizer)


CALL = 'tide{"port": "Wick"}'


@pytest.mark.parametrize("arguments", [{"port": "Wick"}, '{"port":"Wick"}'])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (RECENT, f"u:Tide?$a:«{CALL}$»t:noon$a:«<think></think>At noon.$»"),
        (OPENED, f"u:Tide?$a:<think>«</think>{CALL}$»t:noon$a:<think>«</think>At noon.$»"),
        (CHANNELS, f"u:Tide?<unk>a:«{CALL}<s>»t:noon<unk>a:«At noon.$»"),
        (CUT, f"u:Tide?$a:«{CALL}$»t:noon$a:«At noon.$»"),
        (CUT.replace(" + x.f", " }}{{ x.f"), f"u:Tide?$a:«{CALL}$»t:noon$a:«At noon.$»"),
    ],
    ids=range(5),
)
def test_a_call_and_the_answer_after_it_are_trained(tokenizer, template, expected, arguments):
    assert laid_out(template, tide(arguments), tokenizer) == [expected]


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content", "content"])
@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        (RECENT, "u:1$a:«<think>x</think>2$»", "u:1$a:2$u:3$a:«<think>y</think>4$»"),
        (OPENED, "u:1$a:<think>«x</think>2$»", "u:1$a:2$u:3$a:<think>«y</think>4$»"),
        (CHANNELS, "u:1<unk>a:«[x]2$»", "u:1<unk>a:2<unk>u:3<unk>a:«[y]4$»"),
        (CUT, "u:1$a:<think>«x</think>2$»", "u:1$a:2$u:3$a:<think>«y</think>4$»"),
    ],
    ids=range(4),
)
def test_each_turns_thinking_is_trained_once(tokenizer, template, first, second, field):
    def answer(thinking, text):
        given = f"<think>{thinking}</think>{text}" if field == "content" else thinking
        return assistant(text) | {field: given}

    found = laid_out(
        template, [user("1"), answer("x", "2"), user("3"), answer("y", "4")], tokenizer
    )
    assert [x.replace("\n", "") for x in found] == [first, second]


def test_the_thinking_before_a_call_is_trained(tokenizer):
    """It is also in the next answer's prompt, though the finished chat hides it."""
    expected = f"u:Tide?<unk>a:«[x]{CALL}<s>»t:noon<unk>a:«At noon.$»"
    assert laid_out(CHANNELS, tide(reasoning="x"), tokenizer) == [expected]


def test_every_answer_follows_the_system_text(tokenizer):
    system = {"role": "system", "content": "S"}
    messages = [system, user("1"), assistant("2"), user("3"), assistant("4")]
    assert laid_out(MOVED, messages, tokenizer) == ["[S1]«2$»", "[1]2$[S3]«4$»"]


def test_a_turn_of_weight_0_is_read_and_not_trained(tokenizer):
    messages = [user("1"), assistant("2", weight=0), user("3"), assistant("4", weight=1)]
    assert laid_out(CUT, messages, tokenizer) == ["u:1$a:2$u:3$a:«4$»"]


def test_a_row_may_have_template_arguments_and_begin_with_an_answer(tokenizer):
    fields = {"chat_template_kwargs": {"mode": "fast "}}
    found = laid_out("{{ mode }}" + CUT, [assistant("1"), user("2")], tokenizer, **fields)
    assert found == ["fast a:«1$»u:2$"]


@pytest.mark.parametrize(
    ("template", "messages", "omitted"),
    [
        (CHANNELS, [user("1"), assistant("", tool_calls=2 * calls({}))], "2: a tool call"),
        (CHANNELS, [user("1"), assistant("2", tool_calls=calls({}))], "2: its `content`"),
        (
            MOVED,
            [user("1"), {"role": "system", "content": "S"}, assistant("2")],
            "2: its `content`",
        ),
    ],
    ids=range(3),
)
def test_what_a_template_omits_is_refused(tokenizer, template, messages, omitted):
    with pytest.raises(kvlab.KvlabError, match=f"omits part of message {omitted}"):
        laid_out(template, messages, tokenizer)


@pytest.mark.parametrize("name", ["a.parquet", "exported.jsonl"])
def test_the_null_keys_that_arrow_adds_are_left_out(tokenizer, tmp_path, name):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def row(tool, key):
        parameters = {"properties": {key: {"type": "string"}}}
        messages = [user("?"), assistant(None, tool_calls=calls({key: "x"}, tool))]
        return {"messages": messages, "tools": [{"name": tool, "parameters": parameters}]}

    table = arrow.Table.from_pylist(rows := [row("tide", "port"), row("moon", "day")])
    parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "exported.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    tokenizer = dataclasses.replace(tokenizer, chat_template=RECENT)
    found = read_examples(find_source(tmp_path / name, DataConfig()), tokenizer)
    assert [shown(x, tokenizer) for x in found] == [
        [f"{json.dumps(x['tools'])}u:?$a:«<think></think>{call}$»"]
        for x, call in zip(rows, ['tide{"port": "x"}', 'moon{"day": "x"}'], strict=True)
    ]


def test_a_null_that_was_meant_stays(tokenizer):
    tools = [{"name": "tide", "parameters": {"properties": {"port": {"default": None}}}}]
    (text,) = laid_out(RECENT, tide({"port": None}), tokenizer, tools=json.dumps(tools))
    assert text.startswith(json.dumps(tools) + 'u:Tide?$a:«tide{"port": null}$»')


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ enable_thinking }}", "Did you mean 'enable_thinking'"), (CUT, "takes no arguments")],
    ids=range(2),
)
def test_an_argument_that_the_template_would_ignore_is_refused(template, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        chat.checked_arguments(template, {"enable_thinkng": False})
