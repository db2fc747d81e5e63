"""Writes a cache to a folder, and reads it back once every byte has been verified."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kvlab.checkpoints.caches.encoding import Reader, Writer
from kvlab.errors import KvlabError, check_version
from kvlab.io import files, staging
from kvlab.io.array_files import Arrays
from kvlab.model.building import enable_compilation_cache
from kvlab.model.cache import Cache, record_of, recorded
from kvlab.model.memory import require_host_memory, require_memory
from kvlab.parallel import hosts

FORMAT_VERSION = 1
MANIFEST = "kvlab-cache.json"
# Named by their content, so that a new save overwrites nothing that the last one needs.
_ARRAY_FILE = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")
_FILE_BYTES = 1 << 26  # writing a file copies its arrays, and files are verified in parallel
_REMEDY = "Restore it from a copy, or read the text again."


def check_destination(path: str | Path) -> Path:
    """Returns the folder, and refuses one that is read-only or holds anything but a saved cache."""
    folder = files.local_path(path, "A saved cache")
    leftovers = [x.name for x in files.entries(folder) if _ARRAY_FILE.fullmatch(x.name)]
    if not (files.is_file(folder / MANIFEST) or files.is_vacant(folder, leftovers)):
        raise KvlabError(
            f"{folder} exists and is not a saved cache. Choose another folder, or delete it."
        )
    files.check_writable(folder)
    return folder


def save_cache(cache: Cache, path: str | Path) -> None:
    """Writes the cache, and leaves it usable. An earlier save stays whole until this one is."""
    hosts.require_joined()
    with hosts.together():
        folder = check_destination(path)
    if (origin := (record := record_of(cache)).origin) is None:
        raise KvlabError(
            "This cache has been through jax.jit or a tree map, which drops the record of its "
            "model, so another model could load it unnoticed. Run its last prefill or decode_step "
            "outside jax.jit, and save the cache that this returns."
        )
    cache = recorded(cache, replace(record, origin=origin.fingerprinted()))
    writer = Writer()
    root = writer.encode(cache, "cache")
    with hosts.together():
        if hosts.is_first():
            with staging.replaced_folder(folder, MANIFEST, _ARRAY_FILE) as partial:
                digests = [_write_arrays(x, partial) for x in _groups(writer.arrays)]
                content = {"files": digests, "bytes": writer.sizes}
                content |= {"cache": root, "objects": writer.objects}
                content |= {"sha256": manifest_checksum(content)}
                files.write_versioned(partial / MANIFEST, content, FORMAT_VERSION)


def load_cache(path: str | Path) -> Cache:
    """Reads a cache that `save` wrote. No code from the folder is run.

    Import the module of a policy or a format of your own first. The cache is checked against a
    model when the two first meet.

    That check covers every weight, or only a sample of each array but the experts if the model was
    freed before `save`. The cache is loaded onto one device, and may be used under any mesh.
    """
    enable_compilation_cache()
    folder = files.local_path(path, "A saved cache")
    manifest = _read_manifest(folder)
    try:
        with files.reading(folder), contextlib.ExitStack() as stack:
            _require_room(folder, **manifest["bytes"])
            with ThreadPoolExecutor() as pool:
                paths = [*pool.map(lambda x: _verified(folder, x), manifest["files"])]
            opened = [stack.enter_context(safetensors.safe_open(x, "numpy")) for x in paths]
            homes = {name: x for x in opened for name in x.keys()}  # noqa: SIM118
            reader = Reader(manifest["objects"], lambda x: homes[x].get_tensor(x), folder)
            return reader.decode(manifest["cache"])
    except KvlabError:
        raise
    except (
        *(AttributeError, LookupError, RecursionError, TypeError, ValueError),
        safetensors.SafetensorError,
    ) as error:
        raise KvlabError(
            f"{folder} holds something that this kvlab cannot read ({error!r:.200}). If a newer "
            "kvlab wrote it, upgrade. Otherwise read the text again."
        ) from error


def manifest_checksum(content: dict[str, Any]) -> str:
    """Hashes the values, so that other line ends, indents or orders of keys do no harm."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _groups(arrays: Arrays) -> Iterator[Arrays]:
    """Divides the arrays among files, in order."""
    group: Arrays = {}
    size = 0
    for name, x in arrays.items():
        if group and size + x.nbytes > _FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name], size = x, size + x.nbytes
    yield group


def _write_arrays(arrays: Arrays, folder: Path) -> str:
    """Writes one file, and returns its checksum. `save_file` would ignore the umask."""
    content = safetensors.numpy.save({n: np.asarray(x, order="C") for n, x in arrays.items()})
    digest = hashlib.sha256(content).hexdigest()
    _array_file(folder, digest).write_bytes(content)
    return digest


def _array_file(folder: Path, digest: str) -> Path:
    return folder / f"arrays-{bytes.fromhex(digest)[:8].hex()}.safetensors"


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not files.is_file(path := folder / MANIFEST):
        raise KvlabError(
            f"Found no saved cache in {folder}: it has no {MANIFEST}. Give a folder that kvlab "
            "read or kvlab.save(cache, ...) wrote."
        )
    with files.reading(path):
        content = path.read_bytes()
    try:
        manifest = {**json.loads(content)}
    except (RecursionError, TypeError, ValueError) as error:
        raise KvlabError(f"{path} is damaged or cut short. {_REMEDY}") from error
    check_version(manifest.pop("format_version", None), FORMAT_VERSION, str(path))
    if manifest.pop("sha256", None) != manifest_checksum(manifest):
        raise KvlabError(f"{path} is damaged: its content has changed. {_REMEDY}")
    return manifest


def _verified(folder: Path, digest: str) -> Path:
    if not files.is_file(path := _array_file(folder, digest)):
        raise KvlabError(f"{folder} is damaged: {path.name} is missing. {_REMEDY}")
    with files.reading(path), path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise KvlabError(f"{path} is damaged: it is cut short, or has changed. {_REMEDY}")
    return path


def _require_room(folder: Path, device: int, host: int) -> None:
    remedy = "Use a larger machine, or read the text again with a --policy or a --cache-dtype."
    require_memory(f"Loading {folder}", {"cache": device}, None, remedy)
    require_host_memory(f"Loading {folder} needs", host, None, remedy)
