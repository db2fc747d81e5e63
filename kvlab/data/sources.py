"""Finds the documents that `--data` names."""

import glob
import sysconfig
import tokenize
from pathlib import Path

from kvlab.errors import KvlabError
from kvlab.files import holds_records, read_field, read_text

DEFAULT_DATA = "the source of Python's standard library"

# Installed packages, tests (which many builds leave out) and generated tables.
_NOT_LIBRARY_CODE = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}


def read_documents(data: str | Path | None, text_field: str) -> list[str]:
    """A text file is one document, and so is each JSONL record. Blank ones are dropped."""
    if data is None:
        documents = _standard_library()
    else:
        remedy = "Name the right one with data.text_field."
        documents = [
            document
            for path in _files(data)
            for document in (
                read_field(path, text_field, remedy) if holds_records(path) else [read_text(path)]
            )
        ]
    if not (documents := [document for document in documents if document.strip()]):
        raise KvlabError(f"Found no text in {data or DEFAULT_DATA}. Give --data some text files.")
    return documents


def _files(data: str | Path) -> list[Path]:
    path = Path(data).expanduser()
    if not str(data).strip():
        raise KvlabError("The data path is empty. Give a text file, a folder or a glob.")
    if path.is_file():
        return [path]
    # glob, unlike Path.glob, skips hidden files and takes absolute patterns.
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not (files := [Path(match) for match in matches if Path(match).is_file()]):
        raise KvlabError(f"Found no files at {data}. Give a text file, a folder or a glob.")
    return files


def _standard_library() -> list[str]:
    documents = []
    root = Path(sysconfig.get_path("stdlib"))
    for folder in (root, *sorted(root.iterdir())):
        if folder.name in _NOT_LIBRARY_CODE or not folder.name.replace(".", "").isidentifier():
            continue
        for path in sorted(folder.glob("*.py") if folder == root else folder.rglob("*.py")):
            inside = path.relative_to(root).parts
            if _NOT_LIBRARY_CODE.isdisjoint(inside) and not path.name.startswith("_sysconfigdata"):
                with tokenize.open(path) as source:
                    documents.append(source.read())
    return documents
