"""The model that a run starts from, when it does not start from nothing."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.checkpoints.models import load
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError
from kvlab.model.decoder import Decoder, abstract_model
from kvlab.model.weights import named_arrays, with_arrays


class Pretrained:
    """Keeps the weights on the host, so that the device holds only the copy that trains."""

    def __init__(self, source: Decoder | str | Path, tokenizer: str | Path | None) -> None:
        if isinstance(source, Decoder):
            if tokenizer is not None:
                raise KvlabError("The model is already loaded. Give `tokenizer` to kvlab.load.")
            model, self._config = source, source.config
        else:
            model = load(source, "float32", tokenizer=tokenizer)
            self._config = io.resolve(model.config, {"dtype": "auto"})
        self.tokenizer = model.require_tokenizer()
        self._arrays = jax.device_get(named_arrays(model))

    def config(self, changes: Mapping[str, Any]) -> Config:
        """The model's own, with changes that its weights still fit."""
        config = io.resolve(self._config, changes)
        if config.data.tokenizer != self._config.data.tokenizer:
            raise KvlabError("A loaded model brings its tokenizer. Name another with --tokenizer.")
        wanted = named_arrays(abstract_model(config))
        for name in sorted(wanted.keys() | self._arrays.keys()):
            has, needs = (x[name].shape if name in x else None for x in (self._arrays, wanted))
            if has != needs:
                raise KvlabError(
                    f"The settings do not fit the loaded model: its {name} has shape {has}, and "
                    f"they need {needs}. Leave out the preset and any change of architecture."
                )
        return config

    def build(self, config: Config) -> Decoder:
        arrays = {name: jnp.array(x, jnp.float32) for name, x in self._arrays.items()}
        return with_arrays(abstract_model(config, self.tokenizer), arrays)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self._arrays):
            digest.update(np.ascontiguousarray(self._arrays[name], np.float32).data)
        return digest.hexdigest()[:16]
