"""`tokenize`: prepares a corpus once, as token files that training reads from a disk or a bucket.

The folder has the files that token_files.py describes. Its description is `kvlab-tokens.json`,
which also identifies the tokenizer, and is written last.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvlab.configs import io
from kvlab.data import token_files
from kvlab.data.sources import PREPARED, Locations, find_source
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import ByteTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.io import files, staging

FORMAT_VERSION = 2  # version 1 has no checksums of blocks, or of its description
_MAX_BYTES_CHECKED_AT_ONCE = 4 << 30  # a larger folder is checked block by block, as it is read


@dataclass(frozen=True)
class Tokenized:
    """The result of `tokenize`."""

    out: Path
    documents: int
    train_tokens: int
    validation_tokens: int


def tokenize(
    data: Locations,
    out: str | Path,
    *,
    tokenizer: str | Path = "bytes",
    add_bos_token: bool | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    data_dir: str | None = None,
    val_share: float | None = None,
    progress: bool = True,
) -> Tokenized:
    """Tokenises a corpus on all cores, into a folder that `fit` takes as `data`.

    The held-out share is fixed here. From a bucket, training downloads rows as it needs them, and
    verifies each block's checksum.

    Args:
        data: Text or chats, as for `fit`.
        out: A new folder, which may be in gs://.
        tokenizer: A hub name, a model's folder or a tokenizer.json.
        text_field, encoding, split, data_dir, val_share: The config's `data` settings.
        add_bos_token, progress: As for `fit`.
    """
    given = {"text_field": text_field, "split": split, "tfds_dir": data_dir, "val_share": val_share}
    config = io.from_dict({"data": io.given(given | {"encoding": encoding})}).data
    source, out = find_source(data, config, check=False), files.as_path(out)
    files.check_vacant(out)
    files.check_writable(out)
    chosen = load_tokenizer(tokenizer).with_options(add_bos_token)
    with staging.new_folder(out, last=PREPARED) as partial:
        stored = token_files.write_token_files(source, chosen, config.val_share, partial, progress)
        for name in stored["bytes"]:
            token_files.write_block_checksums(partial / name)
        stored["bytes"] = token_files.file_sizes(partial)
        stored |= {"tokenizer": str(tokenizer), "signature": _signature(chosen)}
        stored["checksum"] = files.digest(stored, 16)
        files.write_versioned(partial / PREPARED, stored, FORMAT_VERSION)
    sizes, width = stored["bytes"], np.dtype(stored["dtype"]).itemsize
    documents = (sizes["train.ends"] + sizes["validation.ends"]) // 8
    return Tokenized(
        out, documents, sizes["train.tokens"] // width, sizes["validation.tokens"] // width
    )


def is_prepared(location: str | Path | None) -> bool:
    """Returns whether a location is a folder from `tokenize`."""
    if location is None or (files.is_remote(location) and not str(location).startswith("gs:")):
        return False
    return files.is_file(files.as_path(location) / PREPARED)


def open_prepared(location: str | Path, tokenizer: Tokenizer) -> token_files.TokenFiles:
    """Opens a folder from `tokenize`. A bucket's tokens stay there, and are read as needed."""
    folder = files.as_path(location)
    stored = files.read_versioned(folder / PREPARED, FORMAT_VERSION)
    has_checksums = "checksum" in stored
    if has_checksums and stored.pop("checksum") != files.digest(stored, 16):
        raise token_files.damaged(folder / PREPARED)
    try:
        if stored["signature"] != _signature(tokenizer):
            raise KvlabError(
                f"{folder} has tokens from the tokenizer {stored['tokenizer']!r}, and this run's "
                "has another vocabulary, or adds other tokens. Use that --tokenizer, with the same "
                "--add-bos-token, or run kvlab tokenize again."
            )
        for name, size in stored["bytes"].items():
            if not files.is_file(folder / name) or files.size_of(folder / name) != size:
                raise KvlabError(f"{folder / name} is missing or cut short. Copy it again.")
        is_large = sum(stored["bytes"].values()) > _MAX_BYTES_CHECKED_AT_ONCE
        if files.is_remote(folder) or (is_large and has_checksums):
            return token_files.memory_map(folder, stored, check_blocks=has_checksums)
        if token_files.fingerprint(folder) != stored["fingerprint"]:
            raise token_files.damaged(folder)
        return token_files.memory_map(folder, stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise KvlabError(f"{folder / PREPARED} is damaged. Run kvlab tokenize again.") from error


def _signature(tokenizer: Tokenizer) -> str:
    """Hashes the vocabulary and the added tokens, however the tokenizer itself is stored."""
    words = {} if isinstance(tokenizer, ByteTokenizer) else tokenizer.backend.get_vocab()
    return files.digest([sorted(words.items()), tokenizer.eos_id, tokenizer.added_ids], 16)
