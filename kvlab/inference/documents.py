"""`read_document`: prefills a document once, for questions that come later."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvlab.errors import KvlabError
from kvlab.inference.engine import Engine
from kvlab.inference.prefixes import prefix_of
from kvlab.inference.runner import not_finite
from kvlab.inference.turns import messages_of
from kvlab.model.cache import Cache, record_of, recorded
from kvlab.model.cache_record import Conversation
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import MeshLike
from kvlab.retention import Policy


def read_document(
    model: Decoder | str | Path,
    text: str | Sequence[int] | np.ndarray,
    *,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    raw: bool = False,
    extrapolate: bool = False,
    prefill_chunk: int | None = None,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
) -> Cache:
    """Prefills a document, and returns its KV cache, which `save` can keep.

    A prompt that follows the cache, in `generate` or `chat`, is a question on the document. It gets
    the answer that `generate(document=text)` gives.

    Args:
        text: The document, or its token ids. End it with a blank line, since a question follows
            it directly.
        policy: Cuts the document to its budget. A budget below 1 is a share of the document.
        raw: Leaves the chat template out of the document, and of the question that follows it.
        Others: As for `generate`.
    """
    if text is None:
        raise KvlabError("There is no document. Give its text, or its token ids.")
    engine = Engine.of(
        model,
        policy=policy,
        cache_dtype=cache_dtype,
        prefill_chunk=prefill_chunk,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
        mesh=mesh,
    )
    prefix = prefix_of(engine, [], text, None, raw)
    engine = replace(engine, spec=prefix.spec)
    prefix.check_lengths(engine, keeps_cache=False)
    logits, cache, _ = engine.prefill(prefix.unread)
    if np.isnan(fetch(logits)).any():
        raise not_finite(cache)
    record = replace(
        record_of(cache),
        origin=engine.identity.fingerprinted(),  # now, since a model given by name is then freed
        asked_policy=policy,
        conversations=(
            Conversation(tuple(messages_of(engine.model, text, raw) or ()), awaits_question=True),
        ),
    )
    return recorded(cache, record)
