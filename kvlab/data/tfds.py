"""Reads prepared TensorFlow Datasets (TFDS) through Grain, without TensorFlow or a network."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kvlab.configs.sections import DataConfig
from kvlab.errors import KvlabError, advice, import_extra, unknown
from kvlab.io.files import local_path, read_json

_PREPARE = (
    "`tfds build {} --file_format=array_record`. Most stock datasets need TensorFlow for that"
)


def find_folder(name: str, data_dir: str | None) -> Path:
    """Returns the folder of the dataset NAME[/CONFIG][:VERSION], by default its newest version."""
    stated = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = local_path(stated, "The TFDS folder")
    dataset, _, version = name.partition(":")
    found = [path.parent for path in (root / dataset).glob(f"{version or '*'}/dataset_info.json")]
    if versions := [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]:
        return max(versions, key=lambda path: tuple(map(int, path.name.split("."))))
    if inside := sorted((root / dataset).glob("*/*/dataset_info.json")):
        configs = dict.fromkeys(f"tfds:{dataset}/{path.parent.parent.name}" for path in inside)
        raise KvlabError(f"The dataset {dataset} has configs. Choose from: {', '.join(configs)}.")
    remedy = advice("name its folder with --data-dir", "set TFDS_DATA_DIR")
    raise KvlabError(
        f"Found no prepared dataset {name!r} in {root}. {remedy} A new one is prepared with "
        f"{_PREPARE.format(name)}."
    )


def text_field_advice() -> str:
    """Returns the remedy for a missing text field, in terms of the running command's flags."""
    return advice("name the field with --text-field", "use --set data.text_field=NAME")


def read_texts(folder: Path, config: DataConfig) -> Iterator[str]:
    """Yields the text field of each record in the configured split, in order."""
    import grain

    info = read_json(folder / "dataset_info.json")
    if (form := info.get("fileFormat", "tfrecord")) != "array_record":
        raise KvlabError(
            f"{folder} is stored as {form}, and kvlab reads only ArrayRecord. Prepare it again "
            f"with {_PREPARE.format(info.get('name'))}, once."
        )
    builder = import_extra("tensorflow_datasets", "tfds").builder_from_directory(folder)
    try:
        records = builder.as_data_source(split=config.split)
    except (ValueError, KeyError, AssertionError) as error:
        raise KvlabError(unknown("split", config.split, builder.info.splits)) from error
    field, in_order = config.text_field, grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    for number, record in enumerate(grain.MapDataset.source(records).to_iter_dataset(in_order)):
        if field not in record:
            raise KvlabError(f"{unknown('text field', field, record)} {text_field_advice()}")
        try:
            yield record[field] if isinstance(record[field], str) else record[field].decode()
        except (AttributeError, UnicodeDecodeError) as error:
            raise KvlabError(
                f"{folder}, record {number}: {field!r} is not UTF-8 text. {text_field_advice()}"
            ) from error
