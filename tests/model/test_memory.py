import pytest

import kvlab
from tests.support import TEXT, random_model, small_config, trainable_config


def test_a_model_that_cannot_fit_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setenv("KVLAB_MEMORY_GB", "16")
    config = kvlab.preset("lrkv-6.3b")
    size = 4 * kvlab.model_size(config).params / 1e9
    with pytest.raises(kvlab.KvlabError, match=f"at least {size:.1f} GB .* has 16.0 GB"):
        kvlab.build(config)


def test_a_cache_or_a_batch_that_no_machine_holds_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KVLAB_MEMORY_GB", "4")
    with pytest.raises(kvlab.KvlabError, match=r"Decoding needs .*cache 5[\d.]+ GB.*--policy"):
        kvlab.generate(random_model(small_config(attention="gqa")), [[1]], max_new_tokens=10**7)
    (tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(kvlab.KvlabError, match=r"Training needs .*activations 8.2 GB"):
        kvlab.fit(trainable_config(dtype="float32"), tmp_path / "a.txt", batch_size=10**6)


@pytest.mark.parametrize("write", [kvlab.save, kvlab.export])
def test_weights_load_only_if_they_fit(tmp_path, monkeypatch, write):
    config = trainable_config(mlp="swiglu", dtype="float32")
    write(random_model(config), tmp_path / "model")
    monkeypatch.setenv("KVLAB_MEMORY_GB", str(3e-9 * kvlab.model_size(config).params))
    assert kvlab.load(tmp_path / "model", "bfloat16").dtype == "bfloat16"
    with pytest.raises(kvlab.KvlabError, match="--dtype bfloat16"):
        kvlab.load(tmp_path / "model", "float32")
