import pytest

import kvlab
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import tokenizer_from_dict
from kvlab.inference.prompts import encode
from kvlab.model.building import abstract_model
from tests.support import small_config, write_word_tokenizer

WORDS = ["<end>", "user", "assistant", "hello", "again"]
TEMPLATE = """{% for message in messages %}
{{ message.role }} {% generation %}{{ message.content }}{% endgeneration %} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant{% endif %}"""


def model_with(folder, template):
    write_word_tokenizer(folder, WORDS, chat_template=template)
    return abstract_model(small_config(), tokenizer_from_dict(load_tokenizer(folder).to_dict()))


def test_text_becomes_a_users_turn_unless_it_is_raw(tmp_path):
    model = model_with(tmp_path, TEMPLATE)
    assert encode(model, "hello", raw=False).tolist() == [1, 3, 0, 2]
    assert encode(model, "hello", raw=True).tolist() == [3]
    turns = [{"role": "assistant", "content": "hello"}, {"role": "user", "content": "again"}]
    assert encode(model, turns, raw=False).tolist() == [2, 3, 0, 1, 4, 0, 2]


def test_a_prompt_is_never_read_as_a_template(tmp_path):
    model = model_with(tmp_path, "{{ messages[0].content }}")
    assert encode(model, "{{ 'hello' }} again", raw=False).tolist() == [0, 0, 0, 4]


def test_a_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("again")
    assert encode(model_with(tmp_path, TEMPLATE), "hello", raw=False).tolist() == [4]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "--raw"),
    ],
)
def test_a_failing_template_is_named(tmp_path, template, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        encode(model_with(tmp_path, template), "hello", raw=False)


def test_a_templates_arguments_reach_it(tmp_path):
    model = model_with(tmp_path, "{{ 'again' if enable_thinking is false else 'hello' }}")
    model.tokenizer = model.tokenizer.with_options(chat_template_args={"enable_thinking": False})
    assert encode(model, "hello", raw=False).tolist() == [4]
