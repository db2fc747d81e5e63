import pytest

import kvlab
from tests.support import TEXT, trainable_config


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a run that lasts long enough to be interrupted."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "text.txt").write_text(TEXT)
    schedule = {"steps": 120, "checkpoint_every": 20, "val_every": 60, "optimizer": "muon"}
    kvlab.write_config(trainable_config(train=schedule), folder / "job.yaml")
    return ("-m", "kvlab", "train", folder / "job.yaml", "--data", folder / "text.txt", "--json")
