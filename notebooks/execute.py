"""Runs notebooks from top to bottom, and saves their outputs in them.

    pip install nbclient ipykernel
    python notebooks/execute.py [NOTEBOOK ...]

Without arguments it runs them all. Each starts in a new folder, so that nothing resumes from an
earlier run. Standard error has progress and warnings, and is printed here instead of being saved.
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).resolve().parent


def execute(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    client = nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as beside:  # so that ".." is the clone
        client.execute(cwd=beside)
    for cell in notebook.cells:
        for output in [x for x in cell.get("outputs", ()) if x.get("name") == "stderr"]:
            print(output.text, end="", file=sys.stderr)
            cell.outputs.remove(output)
        for data in (x.get("data", {}) for x in cell.get("outputs", ())):
            if "text/html" in data:  # a result's repr lists all its numbers again
                del data["text/plain"]
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        print(path.name, flush=True)
        execute(path)
