import kvlab
from kvlab.report import display
from tests.support import trainable_config


def test_a_config_shows_what_is_unusual():
    page = kvlab.preset("tiny", lrkv={"key_rank": 4})._repr_html_()
    assert "lrkv.key_rank" in page
    assert "rope_base" not in page


def test_kept_tokens_are_shaded_and_stay_text():
    policy = kvlab.StreamingLLM(budget=4, sinks=1)
    model = kvlab.build(trainable_config())
    page = kvlab.generate(model, ["<&abc"], policy=policy, max_new_tokens=2)._repr_html_()
    assert 'opacity: 1">&lt;</span>' in page  # the sink
    assert 'opacity: 0.45">&amp;</span>' in page


def test_no_text_becomes_markup(tmp_path):
    (tmp_path / "a.html").write_text(text := '"><script>')
    pages = display.table([[text, {text: [text]}]], [text]), display.paragraph(text)
    assert not any("<script" in page for page in (*pages, display.framed(tmp_path / "a.html")))
