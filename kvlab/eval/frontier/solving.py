"""Makes a method fit a number of bytes: converts the model, trains a scorer and sets the budget."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvlab.compression.distillation import Distillation
from kvlab.compression.methods import checked_ranks, conversion
from kvlab.compression.preparation import (
    CALIBRATION_TOKENS,
    TOKENS_PER_CHANNEL,
    Calibration,
    prepare,
)
from kvlab.compression.stages import saved_stage
from kvlab.configs.cache_dtypes import UNQUANTISED
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.eval.frontier.methods import Method
from kvlab.eval.frontier.sizes import peak_bytes, within
from kvlab.inference.context import context_limit
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.retention import Policy, make_policy
from kvlab.retention.by_name import parse_policy
from kvlab.retention.policies.scorer import has_scorer
from kvlab.train.tasks.policy.pipeline import DEFAULT_TOKENS, LONGEST_DEFAULT_CONTEXT, train_policy

_MOST_ROWS = 64  # of text to fit to, which limits the work at short contexts


@dataclass(frozen=True)
class Setup:
    """All that decodes as one point."""

    model: Decoder
    folder: Path | None  # of a converted model
    policy: Policy | None
    cache_dtype: str | None
    flags: list[str]  # of the policy and the cache dtype

    @functools.cached_property
    def key(self) -> str:
        policy = self.policy and [*self.policy.identity(), *_users_code(self.policy)]
        return files.digest([self.model.fingerprint(), policy, self.cache_dtype], 16)


def _users_code(policy: Policy) -> Iterator[str]:
    """Yields the modules that define a user's policy, since its helpers may have been edited."""
    for kind in type(policy).__mro__:
        if issubclass(kind, Policy) and not kind.__module__.startswith("kvlab."):
            with contextlib.suppress(KeyError, OSError, TypeError):  # a notebook has no file
                yield inspect.getsource(sys.modules[kind.__module__])


@dataclass(frozen=True)
class Solver:
    """Prepares setups, and keeps the models and scorers that they need in `out`."""

    model: Decoder
    context: int
    data: Locations | None  # to calibrate and train on
    reading: dict[str, Any]  # the data's text field and encoding
    predictor: str | Path | None
    seed: int
    out: Path
    progress: bool

    @property
    def tokens(self) -> int:
        """How many tokens a window puts in the cache: all but its last."""
        return self.context - 1

    def solve(self, method: Method, most_bytes: float | None) -> Setup:
        """Returns the setup, or raises the reason that there is none."""
        # Ratios are against a bf16 cache, so a model that computes in float32 stores one too.
        if self.model.dtype == "float32" and (method.policy or method.conversion):
            method = replace(method, cache_dtype=method.cache_dtype or UNQUANTISED)
        model, folder = self._converted(method, most_bytes)
        dtype = method.cache_dtype
        flags = ["--cache-dtype", dtype] if dtype else []
        unevicted = peak_bytes(model, None, dtype, self.tokens)
        if method.policy is None:
            return Setup(model, folder, None, dtype, flags)
        assert most_bytes is not None
        if unevicted <= most_bytes:
            raise KvlabError("The cache is this small without evicting anything.")
        name, settings = parse_policy(method.policy)
        if name == "dynts" and "predictor" not in settings:
            raise KvlabError("Give dynts:predictor=FOLDER, with a folder from kvlab train-dynts.")
        predictor = None
        if name == "learned" and "predictor" not in settings:
            predictor = str(self._scorer(model, folder))
            flags += ["--predictor", predictor]
        policy = make_policy(method.policy, budget=self.tokens, predictor=predictor)
        assert policy is not None
        check_policy(model, policy)
        policy = within(model, policy, dtype, self.tokens, 1, most_bytes)
        flags = ["--policy", method.policy, "--budget", str(policy.budget), *flags]
        return Setup(model, folder, policy, dtype, flags)

    def _converted(self, method: Method, most_bytes: float | None) -> tuple[Decoder, Path | None]:
        if method.conversion is None:
            return self.model, None
        name = method.conversion + (f"-{method.steps}-steps" if method.steps else "")
        if (ratio := method.cache_ratio) is not None:
            return self._saved(f"{name}-{ratio}", lambda: self._convert(method, ratio))
        assert most_bytes is not None
        name += f"-{method.cache_dtype or self.model.dtype}-{int(most_bytes)}-bytes"
        return self._saved(name, lambda: self._fit(method, most_bytes))

    def _saved(self, name: str, make: Callable[[], Decoder]) -> tuple[Decoder, Path]:
        folder = self.out / "models" / name
        return saved_stage(folder, 0, self.model, lambda: (make(), {}))[0], folder

    def _fit(self, method: Method, most_bytes: float) -> Decoder:
        """Converts to within `most_bytes`, again if scales or fixed state leave it too large."""
        ratio = most_bytes / peak_bytes(self.model, None, method.cache_dtype, self.tokens)
        if ratio >= 1:
            raise KvlabError("The cache is this small without converting the model.")
        while True:
            model = self._convert(replace(method, steps=0), ratio)
            if (size := peak_bytes(model, None, method.cache_dtype, self.tokens)) <= most_bytes:
                return self._convert(method, ratio) if method.steps else model
            ratio *= min(most_bytes / size, 0.97)

    def _convert(self, method: Method, ratio: float) -> Decoder:
        name = str(method.conversion)
        try:
            convert = conversion(self.model, name, checked_ranks(name, None), ratio)
        except KvlabError as error:  # its second sentence suggests the flags of `compress`
            remedy = f" State its size, as {name}:cache_ratio=SHARE." if method.policy else ""
            raise KvlabError(str(error).partition(". ")[0] + "." + remedy) from None
        if not method.steps:
            return convert(self.calibration, None)
        distilling = self._prepare(steps=method.steps, method=name)
        return distilling.run(convert(self.calibration, distilling.aligned), None, None)

    def _prepare(self, **options: Any) -> Distillation:
        return prepare(
            self.model,
            self.data,
            context=self.context,
            changes={f"data.{key}": x for key, x in self.reading.items()},
            seed=self.seed,
            progress=self.progress,
            samples=self.out / "samples",
            **options,
        )

    @functools.cached_property
    def calibration(self) -> Calibration:
        """One calibration serves every conversion."""
        text = self._prepare().text
        tokens = min(CALIBRATION_TOKENS, _MOST_ROWS * self.context)
        least = TOKENS_PER_CHANNEL * self.model.config.width
        return Calibration(text, max(tokens, least), self.seed)

    def _scorer(self, model: Decoder, converted: Path | None) -> str | Path:
        if self.predictor is not None and converted is None:
            return self.predictor
        folder = self.out / "scorers" / (converted.name if converted else "original")
        if not has_scorer(folder):
            context = int(min(self.context, LONGEST_DEFAULT_CONTEXT, context_limit(model)))
            train_policy(
                model,
                self.data,
                out=folder,
                context=context,
                max_tokens=min(DEFAULT_TOKENS, _MOST_ROWS * context),
                seed=self.seed,
                progress=self.progress,
                **self.reading,
            )
        return folder
