"""The notebooks' install cell, against the packages of Colab's images, with a stand-in for pip."""

import importlib.metadata
import json
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
JAX = {"jax": "0.7.2", "jaxlib": "0.7.2"}
CUDA_IMAGE = JAX | {"jax_cuda12_plugin": "0.7.2", "jax-cuda12-pjrt": "0.7.2"}  # CPU runtimes' too
TPU_IMAGE = JAX | {"libtpu": "0.0.21"}
UPGRADED = {"kvlab": "0.1.0", "jax": "0.12.1", "jaxlib": "0.12.1"}
NEW_JAX_REQUIRES = [
    'libtpu==0.0.50.*; extra == "tpu"',
    'jax-cuda12-plugin[with-cuda]<=0.12.1,>=0.12.1; extra == "cuda12"',
]
CPU = SimpleNamespace(jax="0.12.1", device_count=1, device_kind="cpu")
GIT = "git+https://example.org/kvlab.git"


def install_cells():
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        (cell,) = (x for x in cells if "install" in x["metadata"].get("tags", ()))
        yield "".join(cell["source"])


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    def run(packages, gpu=False, source=GIT, jax_is_loaded=False):
        packages, asked, shown = dict(packages), [], []

        def call(command, **_):
            if "pip" in command:
                asked.append(command[-1])
                packages.update(UPGRADED)
            return SimpleNamespace(returncode=int(command[0] == "nvidia-smi" and not gpu))

        def distributions():
            return [SimpleNamespace(name=x, version=y) for x, y in packages.items()]

        with monkeypatch.context() as patch:
            patch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
            patch.setattr(shutil, "which", lambda name: name)
            patch.setattr(subprocess, "run", call)
            patch.setattr(importlib.metadata, "distributions", distributions)
            patch.setattr(importlib.metadata, "requires", lambda _: NEW_JAX_REQUIRES)
            patch.setitem(
                sys.modules, "jax", SimpleNamespace(__version__="0.7.2") if jax_is_loaded else None
            )
            kvlab = SimpleNamespace(__version__="0.1.0", devices=lambda: shown.append(1) or CPU)
            patch.setitem(sys.modules, "kvlab", kvlab)
            code = next(install_cells()).replace('SOURCE = ".."', f"SOURCE = {str(source)!r}")
            (tmp_path / "cell.py").write_text(code, "utf-8")
            runpy.run_path(str(tmp_path / "cell.py"))
        assert shown
        return asked

    return run


def test_every_notebook_has_the_same_cell():
    assert len(set(install_cells())) == 1


@pytest.mark.parametrize(
    ("packages", "gpu", "extra", "needs"),
    [
        (CUDA_IMAGE, True, "cuda12", "jax[cuda12]"),
        (JAX | {"jax-cuda13-plugin": "0.7.2"}, True, "cuda13", "jax[cuda13]"),
        (TPU_IMAGE, False, "tpu", "jax[tpu]"),
        (CUDA_IMAGE | UPGRADED, True, "cuda12", "jax[cuda12]"),
        (TPU_IMAGE | UPGRADED, False, "tpu", "jax[tpu]"),
    ],
)
def test_the_runtimes_plugin_is_upgraded_with_jax(run_cell, packages, gpu, extra, needs):
    (asked,) = map(Requirement, run_cell(packages, gpu))
    assert (asked.name, asked.extras, asked.url) == ("kvlab", {extra}, GIT)
    assert PROJECT["optional-dependencies"][extra] == [needs]


def test_a_cpu_runtime_gets_no_extra_and_a_plain_url_is_taken_for_git(run_cell):
    assert run_cell(CUDA_IMAGE, source=GIT.removeprefix("git+")) == [f"kvlab @ {GIT}"]


def test_an_uploaded_wheel_takes_the_extra(run_cell, tmp_path):
    (wheel := tmp_path / "kvlab-0.1.0-py3-none-any.whl").touch()
    assert run_cell(TPU_IMAGE, source=wheel) == [f"{wheel}[tpu]"]


def test_in_a_clone_the_cell_needs_no_edit(run_cell, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    assert run_cell({}, source="..") == [str(ROOT.resolve())]


def test_outside_a_clone_it_asks_for_a_wheel_and_then_finds_it(run_cell, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()  # another project's
    (content := tmp_path / "content").mkdir()
    monkeypatch.chdir(content)
    with pytest.raises(SystemExit, match=r"On Colab: run `pip wheel.*upload"):
        run_cell(TPU_IMAGE, source="..")
    (wheel := content / "kvlab-0.1.0-py3-none-any.whl").touch()
    assert run_cell(TPU_IMAGE, source="..") == [f"{wheel}[tpu]"]


def test_a_working_install_is_left_alone(run_cell):
    assert run_cell(UPGRADED, source="no clone") == []
    assert run_cell(UPGRADED | {"jax-cuda12-plugin": "0.12.1"}, gpu=True) == []
    assert run_cell(UPGRADED | {"libtpu": "0.0.50.1"}) == []


@pytest.mark.parametrize("packages", [TPU_IMAGE, UPGRADED], ids=["first-run", "second-run"])
def test_it_stops_for_a_restart_if_the_old_jax_is_loaded(run_cell, packages):
    with pytest.raises(SystemExit, match=r"old jax is still loaded.*Restart session"):
        run_cell(packages, jax_is_loaded=True)


def test_a_source_that_was_not_set_is_named(run_cell, tmp_path):
    with pytest.raises(SystemExit, match="Set SOURCE"):
        run_cell(CUDA_IMAGE, source=tmp_path)
