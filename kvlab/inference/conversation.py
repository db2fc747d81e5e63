"""`chat`: a conversation whose turns share one KV cache, within an eviction policy's budget."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvlab.configs.fields import check_count
from kvlab.errors import KvlabError
from kvlab.inference.engine import Engine
from kvlab.inference.generation import continue_prompts
from kvlab.inference.prefixes import checked_cache
from kvlab.inference.prompts import checked_text
from kvlab.inference.sampling import Sampling
from kvlab.model.cache import Cache, record_of, recorded
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.retention import Policy
from kvlab.retention.by_name import describe

RESET = "/reset"


@dataclass(frozen=True)
class Turn:
    """One prompt of a conversation, with the reply and the KV cache's size during that reply."""

    prompt: str
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = "refused"  # or "stop", "length", "context", or "reset" after "/reset"
    error: str | None = None  # why the turn was refused
    peak_cache_tokens: int = 0
    cache_bytes: int = 0
    peak_cache_bytes: int = 0
    host_cache_bytes: int = 0
    tokens_per_check: float | None = None


@dataclass(frozen=True)
class Chat(display.Shown):
    """The result of `chat`: every turn, and the largest size that the KV cache reached."""

    turns: list[Turn]
    peak_cache_tokens: int
    cache_bytes: int
    peak_cache_bytes: int
    policy: str
    budget: float | None
    policy_settings: dict[str, Any]
    experts: Traffic | None = None  # with `expert_slots`
    cache: Cache | None = field(default=None, repr=False, compare=False)  # `generate` continues it
    cache_dtype: str | None = None  # None: the model's own
    host_cache_bytes: int = 0  # of the full cache, if the policy kept that on the host


def chat(
    model: Decoder | str | Path,
    prompts: str | Iterable[str],
    *,
    system: str | None = None,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    cache: Cache | None = None,
    raw: bool = False,
    max_new_tokens: int = 512,
    extrapolate: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    prefill_chunk: int | None = None,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    on_text: Callable[[str], None] | None = None,
    on_turn: Callable[[Turn], None] | None = None,
) -> Chat:
    """Replies to each prompt in turn, continuing from the KV cache of the turns before it.

    A turn that is refused, such as one past the model's context, gets an `error` and leaves the
    cache as it was. Ctrl-C ends the conversation, and the finished turns are returned.

    Args:
        prompts: The user's turns. Each is taken only after the previous reply, so an iterator may
            wait for input. "/reset" starts over, from `cache` if there is one.
        system: A system message that opens the conversation. It needs a chat template.
        cache: An earlier chat's, to go on with it, or a document's, to ask about it. It is left as
            it is, and brings its own policy and dtype.
        seed: Each reply has its own random numbers, which depend on this and on its number.
        on_text: Called with each new piece of a reply.
        on_turn: Called with each turn when it ends.
        Others: As for `generate`.
    """
    sampling = Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    check_count("max_new_tokens", max_new_tokens)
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
    sampling.applied_to(engine.model)  # a bad setting would otherwise refuse every turn
    has_template = engine.model.require_tokenizer().chat_template and not raw
    if system is not None and not has_template:
        raise KvlabError("--system needs a chat template, and none is in use. Leave it out.")
    opening = [] if system is None else [{"role": "system", "content": checked_text(system)}]
    if cache is not None:
        if opening:
            raise KvlabError(
                "--system opens a conversation, and this cache has begun. Leave it out."
            )
        if isinstance(cache, Cache) and cache.batch > 1:
            raise KvlabError(
                f"A chat has one row, and this cache {cache.batch}. Choose with cache.take([0])."
            )
        cache = checked_cache(engine.model, cache, engine.spec, 1)
        policy, cache_dtype = cache.policy, cache.dtype
    first, replies = cache, itertools.count(record_of(cache).replies if cache else 0)

    def reply(prompt: str, cache: Cache | None) -> tuple[Turn, Cache | None]:
        if prompt.strip() == RESET:
            return Turn(prompt, finish_reason="reset"), first
        messages: Any = [*opening, {"role": "user", "content": prompt}]
        try:
            result = continue_prompts(
                engine,
                [messages if opening and cache is None else prompt],
                sampling,
                max_new_tokens,
                streams=[next(replies)],
                cache=cache,
                return_cache=True,
                raw=raw,
                on_text=(lambda _, text: on_text(text)) if on_text else None,
            )
        except KvlabError as error:
            return Turn(prompt, error=str(error)), cache
        (output,) = result.outputs
        sizes = (result.peak_cache_tokens, result.cache_bytes, result.peak_cache_bytes)
        turn = Turn(prompt, output.text or "", output.tokens, output.finish_reason, None, *sizes)
        on_host, gain = result.host_cache_bytes, result.tokens_per_check
        return replace(turn, host_cache_bytes=on_host, tokens_per_check=gain), result.cache

    turns = list[Turn]()
    is_many = isinstance(prompts, Iterable) and not isinstance(prompts, str)
    with contextlib.suppress(KeyboardInterrupt):
        for prompt in prompts if is_many else [prompts]:
            if not isinstance(prompt, str):
                raise KvlabError(f"Each turn must be text, not {prompt!r:.60}.")
            turn, cache = reply(prompt, cache)
            turns.append(turn)
            if on_turn:
                on_turn(turn)
    return Chat(
        turns,
        peak_cache_tokens=max((x.peak_cache_tokens for x in turns), default=0),
        cache_bytes=max((x.cache_bytes for x in turns), default=0),
        peak_cache_bytes=max((x.peak_cache_bytes for x in turns), default=0),
        experts=engine.experts.traffic if engine.experts else None,
        cache=cache and recorded(cache, replace(record_of(cache), replies=next(replies))),
        cache_dtype=cache_dtype,
        host_cache_bytes=max((x.host_cache_bytes for x in turns), default=0),
        **describe(policy),
    )
