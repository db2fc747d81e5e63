"""`serve`: checks its settings, and runs a server until a signal stops it."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kvlab.configs.fields import check_counts
from kvlab.errors import KvlabError
from kvlab.inference.engine import Engine
from kvlab.inference.sampling import Sampling
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.retention import Policy
from kvlab.serving.access import checked_key


@dataclass(frozen=True)
class Served(display.Shown):
    """The result of `serve`: where it listened, and what it answered in full."""

    url: str
    name: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def serve(
    model: Decoder | str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    batch_size: int = 16,
    max_queue: int = 256,
    max_new_tokens: int = 4096,
    conversation_cache_gb: float = 1.0,
    prefill_chunk: int | None = None,
    extrapolate: bool = False,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> Served:
    """Serves a model with OpenAI's protocol, until SIGTERM or Ctrl-C.

    Running requests then finish, unless a second signal comes. A request's body may have 8 MiB.
    With over four answers running, streams get four tokens at a time.

    With a seed, choice i has the tokens of `generate`'s prompt i, up to rounding. `echo` with
    `logprobs` scores a prompt as a perplexity window. A policy that keeps the prompt scores one
    past its budget only with `max_tokens=0`. Under an evicting policy, a reply ends by default at
    LongRoPE's switch.

    Args:
        host: Any but a loopback address needs a key in the environment variable KVLAB_API_KEY.
        port: 0 takes any that is free.
        name: What clients call the model. By default `model`, or "kvlab" for a loaded one.
        batch_size: The most sequences that decode at once.
        max_queue: The most that may wait beside those. Further requests get status 429.
        max_new_tokens: The limit of a chat reply whose request states none.
        conversation_cache_gb: The memory in which conversations' caches wait for their next turn.
            Up to 128 are kept.
        on_ready: Called with the server's URL, once it takes requests.
        Others: As for `generate`.
    """
    checked_key(host)
    check_counts(batch_size=batch_size, max_new_tokens=max_new_tokens)
    check_counts(0, port=port, max_queue=max_queue)
    if not 0 <= conversation_cache_gb < math.inf:
        raise KvlabError(f"conversation_cache_gb must be 0 or more, not {conversation_cache_gb}.")
    if hosts.is_joined():
        raise KvlabError("A server runs in one process. Use a --mesh of this host's devices.")
    from kvlab.serving.server import Server  # which needs the extra

    engine = Engine.of(
        model,
        policy=policy,
        cache_dtype=cache_dtype,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
        mesh=mesh,
    )
    engine.model.require_tokenizer()
    Sampling().applied_to(engine.model)  # refuses a generation config that every request would
    name = name or ("kvlab" if isinstance(model, Decoder) else str(model))
    server = Server(
        replace(engine, online=True),
        name,
        host=host,
        port=port,
        max_queue=max_queue,
        max_new_tokens=max_new_tokens,
        conversation_bytes=int(conversation_cache_gb * 1e9),
    )
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, server.on_signal))
        with server:
            if on_ready:
                on_ready(server.url)
            server.wait()
    totals = ["request_seconds_count"]
    totals += [f"{x}_tokens_total" for x in ("prompt", "cached", "completion")]
    counts = (int(server.metrics.registry.get_sample_value(f"kvlab_{x}") or 0) for x in totals)
    return Served(server.url, name, *counts)
