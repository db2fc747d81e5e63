"""A Hub model that will be refused is refused before its weights are downloaded."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

import kvlab
from kvlab.checkpoints.models import model_size
from tests.checkpoints.huggingface import cases

INDEX = "model.safetensors.index.json"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A stand-in for the Hub's client, which copies the files that are asked for to `cache`."""
    config, tensors = cases.published_config("mixtral"), cases.recorded_tensors("mixtral")
    remote, cache = cases.write_folder(tmp_path / "remote", config, tensors), tmp_path / "cache"
    cache.mkdir()

    def model_info(name, revision):
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=x.name) for x in remote.iterdir()]
        )

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, x, revision: shutil.copy(remote / x, cache)
    )
    return remote


def assert_refused_early(repository, message, **options):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.load("some/model", **options)
    assert not list((repository.parent / "cache").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4 .hf_quant_con"),
        ("quantize_config.json", {"bits": 4}, "quantised by GPTQ"),
        ("adapter_config.json", {}, "PEFT adapter"),
        ("config.json", cases.published_config("llama") | {"clip_qkv": 8}, "clip_qkv"),
        (INDEX, {"metadata": {"total_size": 10**18}, "weight_map": {"a": "b"}}, "GB of disk"),
    ],
)
def test_a_small_file_that_rules_the_model_out(repository, name, content, message):
    (repository / name).write_text(json.dumps(content))
    assert_refused_early(repository, message)


def test_a_model_that_cannot_fit_unless_its_experts_are_offloaded(repository, monkeypatch):
    monkeypatch.setenv("KVLAB_MEMORY_GB", "0.00012")  # the experts are 95 of 180 kB
    assert_refused_early(repository, "This model needs at least", dtype="float32")
    assert kvlab.load("some/model", "float32", experts_on_host=True).host_experts


@pytest.mark.parametrize("name", ["some/model", "model"])
def test_a_models_size_needs_only_its_config(repository, name):
    params = sum(x.size for x in cases.recorded_tensors("mixtral").values())
    assert model_size(name).params == model_size(repository).params == params
    assert [x.name for x in (repository.parent / "cache").iterdir()] == ["config.json"]
