"""Finds the documents that `--data` names, and streams them in pieces of bounded size."""

import glob
import itertools
import os
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvlab.configs.sections import DataConfig
from kvlab.data import recall, sums, tfds
from kvlab.errors import KvlabError
from kvlab.io.files import is_remote
from kvlab.io.records import holds_records, read_field
from kvlab.io.text_files import LONGEST_LINE, check_encoding, read_blocks

DEFAULT_DATA = "the source of Python's standard library"
PREPARED = "kvlab-tokens.json"  # marks a folder from `kvlab tokenize`

# Installed packages, tests (which many builds leave out) and generated tables.
_NOT_LIBRARY_CODE = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}

Locations = str | Path | Sequence[str | Path]  # what one `--data` names, or several
Document = Iterable[str]  # pieces of text; only a large text file has more than one


@dataclass(frozen=True)
class Source:
    """A named corpus, which can be read any number of times."""

    name: str
    files: list[Path]  # the text changes only if one of these does
    read: Callable[[], Iterable[Document]]
    text_field: str | None = None  # None unless `files` are the user's text or record files
    variant: str = ""  # tells apart texts that come from the same `files`
    encoding: str = "utf-8"  # of those `files` that have no byte-order mark

    def check(self) -> None:
        """Reads the first document, so that a wrong field or a blank file fails before any work."""
        next(self.documents())

    def documents(self) -> Iterator[Document]:
        """Yields the documents that are not blank. A text file is one, and so is each record."""
        empty = True
        for pieces in map(iter, self.read()):
            start, blank = [], 0
            for piece in pieces:
                start.append(piece)
                if piece.strip():
                    empty = False
                    yield itertools.chain(start, pieces)
                    break
                if (blank := blank + len(piece)) > LONGEST_LINE:
                    raise KvlabError(
                        f"A file of {self.name} starts with white space past the limit of "
                        f"{LONGEST_LINE:,} characters. Leave it out."
                    )
        if empty:
            raise KvlabError(f"Found no text in {self.name}. Give --data some text files.")


def find_source(data: Locations | None, config: DataConfig, check: bool = True) -> Source:
    """Returns the documents of every location, in order. All must exist before any is read.

    With `check`, the first document of each of several locations is read too, to fail early.
    """
    if data is None:
        files = _standard_library()
        return Source(DEFAULT_DATA, files, lambda: map(_read_python, files))
    first, *others = sources = [_find_one(location, config) for location in as_locations(data)]
    if not others:
        return first
    for source in sources if check else ():
        source.check()
    return Source(
        ", ".join(source.name for source in sources),
        [path for source in sources for path in source.files],
        lambda: itertools.chain.from_iterable(source.read() for source in sources),
        config.text_field if all(source.text_field for source in sources) else None,
        "".join(source.variant for source in sources),
        check_encoding(config.encoding),
    )


def as_locations(data: Locations) -> list[str | Path]:
    """Returns one location or several as a list, which is never empty."""
    if isinstance(data, str | os.PathLike):
        return [data]
    if isinstance(data, Sequence) and data and all(isinstance(x, str | os.PathLike) for x in data):
        return list(data)
    raise KvlabError(f"`data` must be a path or a list of paths, not {data!r:.60}.")


def _find_one(data: str | Path, config: DataConfig) -> Source:
    if isinstance(data, str) and data in sums.NAMES:
        traces = lambda: ([x] for x in sums.traces(data))  # noqa: E731
        return Source(data, [Path(sums.__file__)], traces, variant=data)
    if recall.task_named(data):
        raise KvlabError(
            f"{data} is token ids, which only train and compare take, as their only data. "
            "Here, give text."
        )
    if isinstance(data, str) and data.startswith("tfds:"):
        folder = tfds.find_folder(data.removeprefix("tfds:"), config.tfds_dir)
        texts = lambda: ([text] for text in tfds.read_texts(folder, config))  # noqa: E731
        return Source(data, sorted(folder.iterdir()), texts)
    files, field, encoding = _files(data), config.text_field, check_encoding(config.encoding)
    variant = "" if encoding == "utf-8" else encoding
    return Source(
        str(data), files, lambda: _read_files(files, field, encoding), field, variant, encoding
    )


def _read_files(files: list[Path], text_field: str, encoding: str) -> Iterator[Document]:
    for path in files:
        if holds_records(path):
            texts = read_field(path, text_field, tfds.text_field_advice(), encoding=encoding)
            yield from ([text] for text in texts)
        else:
            yield read_blocks(path, encoding)


def _files(data: str | Path) -> list[Path]:
    path = Path(data).expanduser()
    if not str(data).strip():
        raise KvlabError("The data path is empty. Give a text file, a folder or a glob.")
    if is_remote(data):
        raise KvlabError(
            f"{data} is a URL, and text is read from a disk. Copy or mount it first. "
            "Training reads a bucket's folder from kvlab tokenize."
        )
    if (path / PREPARED).is_file():
        raise KvlabError(f"{data} holds token files, which are for training. Here, give text.")
    if path.is_file():
        return [path]
    # glob, unlike Path.glob, skips hidden files and takes absolute patterns.
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not (files := [Path(match) for match in matches if Path(match).is_file()]):
        raise KvlabError(f"Found no files at {data}. Give a text file, a folder or a glob.")
    return files


def _standard_library() -> list[Path]:
    files = []
    root = Path(sysconfig.get_path("stdlib"))
    for folder in (root, *sorted(root.iterdir())):
        if folder.name in _NOT_LIBRARY_CODE or not folder.name.replace(".", "").isidentifier():
            continue
        for path in sorted(folder.glob("*.py") if folder == root else folder.rglob("*.py")):
            inside = path.relative_to(root).parts
            if _NOT_LIBRARY_CODE.isdisjoint(inside) and not path.name.startswith("_sysconfigdata"):
                files.append(path)
    return files


def _read_python(path: Path) -> Document:
    with tokenize.open(path) as source:
        return [source.read()]
