"""Each setting of a generation config that changes the output is applied, or refused."""

import json

import pytest

import kvlab
from kvlab.checkpoints.huggingface.configs import read_sampling
from kvlab.inference.sampling import Sampling
from tests.checkpoints.huggingface import cases
from tests.support import write_word_tokenizer

PROMPT = [7, 8, 9]


def write(folder, settings):
    cases.write_folder(folder, cases.published_config("llama"), cases.recorded_tensors("llama"))
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.transformers
def test_suppressed_tokens_and_stop_strings_give_transformers_tokens(tmp_path):
    import torch

    from tests.checkpoints.huggingface.record import open_in_transformers

    theirs, settings = open_in_transformers(write(tmp_path, {})), {}

    def continuation():
        tokens = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=12, **settings)
        return tokens[0, len(PROMPT) :].tolist()

    # Each setting bars a token that the ones before it give.
    settings["begin_suppress_tokens"] = continuation()[:1]
    settings["suppress_tokens"] = continuation()[1:2]
    settings |= {"eos_token_id": continuation()[2], "min_new_tokens": 5}
    expected = continuation()
    write_word_tokenizer(tmp_path, [f"<{n}>" for n in range(29)])
    stop = " ".join(f"<{n}>" for n in expected[6:8])
    model = kvlab.load(write(tmp_path, settings | {"stop_strings": stop}))
    assert kvlab.generate(model, [PROMPT], max_new_tokens=12).outputs[0].tokens == expected[:8]


@pytest.mark.parametrize(
    "settings", [{"num_beams": 4}, {"forced_eos_token_id": 0}, {"bad_words_ids": [[3, 4]]}]
)
def test_another_setting_stops_only_generation_and_survives_an_export(tmp_path, settings):
    model = kvlab.load(write(tmp_path / "in", settings | {"min_p": 0.1}))
    with pytest.raises(kvlab.KvlabError, match=f"{min(settings)}=.*--plain-sampling"):
        kvlab.generate(model, [PROMPT])
    out = kvlab.export(model, tmp_path / "out").out
    exported = json.loads((out / "generation_config.json").read_text())
    assert exported.items() >= (settings | {"min_p": 0.1}).items()
    assert Sampling().applied_to(kvlab.load(out, plain_sampling=True)).min_p == 0


def test_a_setting_for_sampling_does_not_stop_greedy_decoding(tmp_path):
    model = kvlab.load(write(tmp_path, {"do_sample": True, "typical_p": 0.9}))
    with pytest.raises(kvlab.KvlabError, match="typical_p"):
        Sampling().applied_to(model)
    assert Sampling(temperature=0).applied_to(model).temperature == 0


@pytest.mark.transformers
def test_transformers_own_defaults_are_not_refused():
    import transformers

    defaults = transformers.GenerationConfig._get_default_generation_params()
    assert read_sampling({}, defaults)["unsupported"] == []
