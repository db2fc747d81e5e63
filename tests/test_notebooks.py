"""The notebooks' saved outputs, and their cells with tiny models in place of the hub's."""

import json
import re
from pathlib import Path

import pytest

import kvlab
from tests.support import trainable_config
from tests.test_examples import ROOT, stand_ins, workplace  # noqa: F401

every_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.stem
)


@every_notebook
def test_the_saved_outputs_are_of_one_clean_run(path):
    """If this fails after an edit, run notebooks/execute.py on the notebook."""
    cells = [x for x in json.loads(path.read_text("utf-8"))["cells"] if x["cell_type"] == "code"]
    assert [x["execution_count"] for x in cells] == list(range(1, len(cells) + 1))
    assert cells[-1]["outputs"]
    for output in (x for cell in cells for x in cell["outputs"]):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        assert not re.search(r"""[\s"'](/[\w.-]+){3}|━""", json.dumps(output, ensure_ascii=False))
    assert path.stat().st_size < 300_000


@pytest.mark.examples
@pytest.mark.usefixtures("workplace")
@every_notebook
def test_a_notebook_runs(path, stand_ins):  # noqa: F811
    import nbclient
    import nbformat

    kvlab.write_config(trainable_config(lrkv={"key_rank": 2, "value_rank": 2}), "small.yaml")
    small = {"MODEL": str(stand_ins / "dense"), "PRESET": "small.yaml", "DATA": "corpus"}
    small |= {"VARIANTS": ["lrkv"], "POLICIES": ["h2o"], "STEPS": 6, "SAMPLES": 1, "TOKENS": 512}
    small |= {"METHODS": ["int8"], "RATIOS": [4]}
    if "accelerator" in path.stem:
        one_row = ["--parts", "model", "--shrink", "512", "--only", "Full"]
        small |= {"SOURCE": str(ROOT), "CHECK": [], "BENCHMARK": one_row}
    if "dynts" in path.stem:
        sums = (
            {"question": f"{n} + {n}?", "answer": f"Twice {n}. #### {2 * n}"} for n in range(10, 22)
        )
        Path("sums.jsonl").write_text("".join(json.dumps(x) + "\n" for x in sums))
        small |= {"TRAIN": "sums.jsonl", "TEST": "sums.jsonl", "SOLUTIONS": True, "BATCH_SIZE": 2}
        small |= {"TEST_PROBLEMS": 2, "MAX_TOKENS": 24, "BUDGET": 96, "WINDOW": 4}
    if "document" in path.stem:
        small |= {"DOCUMENT_TOKENS": 512, "SCORER_TOKENS": 1536, "WEIGHT_DTYPE": "int4"}
        small |= {"NEW_TOKENS": 4, "SHARE": 1 / 8}
    notebook = nbformat.read(path, 4)
    (cell,) = (x for x in notebook.cells if "parameters" in x.metadata.get("tags", ()))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in small.items())
    if has_report := re.search("swap|frontier|dynts", path.stem):  # which the prose points to
        notebook.cells.append(nbformat.v4.new_code_cell("result"))
    nbclient.NotebookClient(notebook, timeout=600).execute()
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", ())]
    assert any(
        "image/png" in x
        or re.search("<img|<span style", x.get("text/html", ""))
        or re.search(r"\| Full (bf16 )?cache", x.get("text/markdown", ""))
        for x in shown
    )
    assert not has_report or "<iframe" in shown[-1]["text/html"]
    nbformat.write(notebook, path.name)
