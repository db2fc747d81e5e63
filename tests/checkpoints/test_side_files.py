"""Predictors, route traces and labels: small files that must not give a silent wrong number."""

import gzip
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import kvlab
from kvlab.offload.predictor import predictor_for, save_route_predictor
from kvlab.offload.traces import read_trace, write_trace
from kvlab.retention.policies.predictor import check_predictor, load_predictor, save_predictor
from kvlab.train.tasks.dynts import labels
from tests.checkpoints.test_stored_formats import FORMAT_1
from tests.support import assert_same_arrays


@pytest.fixture(scope="module")
def mixture():
    return kvlab.load(FORMAT_1 / "routes" / "mixture")


@pytest.fixture(params=["predictor", "route-predictor"])
def stored(request, tmp_path, mixture):
    """A format 1 predictor's weights file, and how to load and to save it."""
    if request.param == "predictor":
        folder = shutil.copytree(FORMAT_1 / "predictor", tmp_path / "copy")
        return folder / "predictor.safetensors", lambda: load_predictor(folder), save_predictor
    folder = shutil.copytree(FORMAT_1 / "routes", tmp_path / "copy")
    path = folder / "route-predictor.safetensors"
    path.write_bytes(gzip.decompress(path.with_suffix(".safetensors.gz").read_bytes()))
    return path, lambda: predictor_for(mixture, folder), save_route_predictor


def flip_a_low_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x + np.inf, "infinity"),
        (lambda x: x[1:], "wrong shape|does not belong"),
    ],
)
def test_a_predictor_with_unusable_weights_is_refused(stored, change, message):
    path, load, _ = stored
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays | {min(arrays): change(arrays[min(arrays)])}, path)
    with pytest.raises(kvlab.KvlabError, match=message):
        load()


def test_a_new_predictor_comes_back_whole_or_is_refused(stored):
    path, load, save = stored
    save(predictor := load(), path.parent)
    assert_same_arrays(load(), predictor)
    flip_a_low_bit(path)
    with pytest.raises(kvlab.KvlabError, match="has changed"):
        load()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(kvlab.KvlabError, match="damaged"):
        load()


def test_a_predictor_in_memory_is_refused_too(stored, mixture):
    predictor = stored[1]()
    is_dynts = stored[2] is save_predictor
    (predictor.input_scale if is_dynts else predictor.outward.bias)[...] *= np.nan
    with pytest.raises(kvlab.KvlabError, match="NaN"):
        check_predictor(predictor) if is_dynts else predictor_for(mixture, predictor)


def test_a_changed_or_impossible_trace_is_refused(tmp_path):
    trace, path = read_trace(FORMAT_1 / "routes/trace.safetensors"), tmp_path / "t.safetensors"
    write_trace(trace, path)
    flip_a_low_bit(path)
    with pytest.raises(kvlab.KvlabError, match="has changed"):
        kvlab.replay_routes(path, 2)
    write_trace(replace(trace, experts=1), path)
    with pytest.raises(kvlab.KvlabError, match="experts that do not exist"):
        kvlab.replay_routes(path, 2)


def test_damaged_labels_are_made_again(tmp_path, monkeypatch):
    arrays = {"hidden": np.ones((3, 2), np.float32), "importance": np.float32([1, 2, 3])}
    monkeypatch.setattr(labels, "label", lambda model, trace: arrays)
    trace, path = labels.LabelledTrace(np.arange(5), slice(1, 4)), tmp_path / "labels.safetensors"
    labels.Labelled.make(None, trace, path)
    flip_a_low_bit(path)
    assert labels.Labelled.make(None, trace, path).read()[1].tolist() == [1, 2, 3]
