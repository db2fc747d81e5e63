"""`generate`: checks and tokenises its prompts, runs the engine, and reports what it measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.inference.context import answer_room
from kvlab.inference.engine import Engine
from kvlab.inference.prefixes import Prefix, prefix_of
from kvlab.inference.prompts import Prompt
from kvlab.inference.requests import CacheUsage, Request, Result
from kvlab.inference.sampling import Sampling
from kvlab.inference.text import Output
from kvlab.model.cache import Cache, concatenate, record_of
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy
from kvlab.retention.by_name import describe

_OUTPUTS_SHOWN = 8  # in a notebook


@dataclass(frozen=True)
class Generation:
    """The result of `generate`: one output per prompt, the KV cache's size and the throughput."""

    outputs: list[Output]  # one for each prompt
    peak_cache_tokens: int  # the most filled slots in any row and layer, in decoding
    peak_cache_bytes: int  # allocated for the whole batch while decoding, padding included
    # The most allocated during prefill: the cache, the layer being cut, and any document or earlier
    # cache.
    prefill_cache_bytes: int
    # The whole batch's, without prefill and compiling; None if no step ran.
    decode_tokens_per_s: float | None
    experts: Traffic | None = None  # with `expert_slots`
    # Each prompt's token ids.
    prompt_tokens: Sequence[np.ndarray] = field(default=(), repr=False, compare=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False, compare=False)
    # What the longest sequence needed at its peak while decoding, without padding. It includes
    # positions, scales and the policy's state. Compare methods by this.
    cache_bytes: int = 0
    policy: str = "full"  # the eviction policy's name
    budget: float | None = None
    policy_settings: dict[str, Any] = field(default_factory=dict)
    cache: Cache | None = field(default=None, repr=False, compare=False)  # with `return_cache`
    cache_dtype: str | None = None  # how the cache was stored; None: in the model's dtype
    host_cache_bytes: int = 0  # the longest sequence's full cache, if that was on the host
    tokens_per_check: float | None = None  # tokens gained by each pass over a policy's full cache
    shared_bytes: int = 0  # what all sequences share, such as a scorer's weights

    def _repr_html_(self) -> str:
        """Renders the outputs, shading each token by the share of layers and heads that kept it."""
        text_of: Any = self.tokenizer.token_text if self.tokenizer else "{} ".format
        parts = []
        for prompt, output in zip(self.prompt_tokens[:_OUTPUTS_SHOWN], self.outputs, strict=False):
            if output.kept_share is None:
                parts.append(display.paragraph(output.text or str(output.tokens)))
            else:
                texts = map(text_of, [*prompt.tolist(), *output.tokens])
                parts.append(display.shaded(zip(texts, [*output.kept_share, 1], strict=False)))
        if len(self.outputs) > _OUTPUTS_SHOWN:
            parts.append(display.paragraph(f"… and {len(self.outputs) - _OUTPUTS_SHOWN:,} more."))
        return "".join(parts) + display.fields_table(self, without=["outputs"])


def generate(
    model: Decoder | str | Path,
    prompts: str | Sequence[Prompt] | np.ndarray,
    *,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    document: str | Sequence[int] | np.ndarray | None = None,
    cache: Cache | None = None,
    return_cache: bool = False,
    raw: bool = False,
    max_new_tokens: int | Sequence[int] = 128,
    extrapolate: bool = False,
    logprobs: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    seed: int = 0,
    streams: Sequence[int] | None = None,
    batch_size: int | None = None,
    prefill_chunk: int | None = None,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    on_text: Callable[[int, str], None] | None = None,
    progress: bool = False,
) -> Generation:
    """Generates a continuation of each prompt.

    Args:
        model: A model, or whatever `load` takes.
        prompts: Texts, lists of chat messages or lists of token ids, of any lengths.
        policy: A KV cache eviction policy, such as `kvlab.H2O(budget=256)`.
        cache_dtype: Stores the KV cache in a format such as "int8" or "lean4".
        document: Is read once, and cut to the policy's budget before any prompt is seen. Each
            prompt is then a question on it. Nothing is put between them, so end the document with
            a blank line. Without a policy, all rows attend to one copy of a document of 256 tokens
            or more, except under int4, a lean dtype, offloaded experts or `return_cache`.
        cache: Continues from an earlier result's cache, which is left as it is and brings its own
            policy and dtype. A text is the user's next turn. One row serves all prompts.
        return_cache: Keeps each prompt's row, with its last token, as the result's `cache`.
        max_new_tokens: The most tokens in an answer. `generate` also takes one for each prompt.
        extrapolate: Goes past the context that the model states. Without it a longer prompt or
            document is refused, and an answer stops there with the `finish_reason` "context". Under
            `StreamingLLM(by_slot=True)` with `prefill_chunk`, only the budget and one chunk must
            fit the context.
        logprobs: Gives the model's own log-probability of each new token.
        raw: Continues texts as they are, even if the model has a chat template.
        temperature, top_k, top_p, repetition_penalty: By default those of `config.sampling`.
            Temperature 0 is greedy. Giving top_k or top_p to a greedy model samples at 1.
        stop: Strings that end a row, beside those of `config.sampling`.
        ignore_eos: Goes on past the model's stop tokens and stop strings.
        seed, streams: A prompt's random numbers depend only on the seed and its stream, which
            is by default its place in the list.
        batch_size: How many rows decode at once, or None for all. A row that ends takes the next
            prompt. Equal prompts that follow each other share one prefill.
        prefill_chunk: Prefills this many tokens at a time, which bounds prefill's memory.
            A policy then evicts between chunks.
        expert_slots: Offloads the experts to the host, and caches this many per layer on device.
        expert_policy: Chooses the cached experts, such as "lru". It changes no token, beyond
            rounding.
        route_predictor: For "expertflow": the folder that `train_routes` wrote.
        mesh: Such as "tensor=4". By default, wherever the model is.
        on_text: Called with a prompt's index and each new piece of its text.
        progress: Counts tokens on standard error. A row that stops early counts in full.
    """
    sampling = Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        ignore_eos=ignore_eos,
        seed=seed,
    )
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
    found = continue_prompts(
        engine,
        prompts,
        sampling,
        max_new_tokens,
        streams=streams,
        document=document,
        cache=cache,
        return_cache=return_cache,
        raw=raw,
        on_text=on_text,
        progress=progress,
    )
    outputs = [x if logprobs else replace(x, logprobs=None) for x in found.outputs]
    return replace(found, outputs=outputs)


def continue_prompts(
    engine: Engine,
    prompts: str | Sequence[Prompt] | np.ndarray,
    sampling: Sampling,
    max_new_tokens: int | Sequence[int],
    *,
    streams: Sequence[int] | None = None,
    document: str | Sequence[int] | np.ndarray | None = None,
    cache: Cache | None = None,
    return_cache: bool = False,
    raw: bool = False,
    on_text: Callable[[int, str], None] | None = None,
    progress: bool = False,
) -> Generation:
    """Does the work of `generate`, with the settings of an engine that the caller already has."""
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise KvlabError(f"Give a text or a list of prompts, not {prompts!r:.60}.")
    if not (prompts := [prompts] if isinstance(prompts, str) else list(prompts)):
        raise KvlabError("There is no prompt. Give at least one.")
    count, model = len(prompts), engine.model
    limits = _for_each("max_new_tokens", max_new_tokens, count)
    streams = _for_each("streams", range(count) if streams is None else streams, count)
    sampling.applied_to(model)  # refuses a bad setting before a document is read
    prefix = prefix_of(engine, prompts, document, cache, raw)
    engine = replace(engine, spec=prefix.spec, batch_size=min(engine.batch_size or count, count))
    prefix.check_lengths(engine, return_cache)
    flags: dict[str, Any] = {"return_cache": return_cache, "streams_text": bool(on_text)}
    requests = [
        Request(prompt, limits[n], sampling, streams[n], prefix_row=prefix.rows[n], **flags)
        for n, prompt in enumerate(prefix.prompts)
    ]
    if engine.spec.small:
        _require_full_caches(engine, prefix, requests)
    start, document_bytes = prefix.read(engine)
    requests = [replace(x, prefix=start) for x in requests]
    results = _run(engine, requests, on_text, progress)
    usage, outputs = CacheUsage.peak(x.usage for x in results), [x.output for x in results]
    kept = None
    if return_cache:
        kept = concatenate([x.cache for x in results if x.cache])
        kept = prefix.with_replies(model, kept, start, outputs)
    seconds = sum(x.decode_seconds for x in results)
    checks = sum(x.checks for x in results)
    return Generation(
        outputs,
        usage.tokens,
        usage.peak_cache_bytes,
        max(usage.prefill_cache_bytes, document_bytes),
        sum(x.decode_steps for x in results) / seconds if seconds else None,
        engine.experts.traffic if engine.experts else None,
        [x.history for x in requests],
        model.tokenizer,
        usage.cache_bytes,
        cache=kept,
        cache_dtype=prefix.spec.cache_dtype,
        host_cache_bytes=usage.host_cache_bytes,
        tokens_per_check=sum(len(x.tokens) - 1 for x in outputs) / checks if checks else None,
        shared_bytes=prefix.spec.shared_bytes,
        **describe(prefix.spec.policy),
    )


def _require_full_caches(engine: Engine, prefix: Prefix, requests: Sequence[Request]) -> None:
    """Refuses, before a document is read, what could not hold a full copy of it in every row."""
    before = np.array([*map(len, prefix.unread)]) + (
        record_of(prefix.cache).fed if prefix.cache else 0
    )
    lengths = before[prefix.rows] + [len(x.prompt) for x in requests]
    room = answer_room(engine.model, engine.spec.policy, lengths.min(), engine.extrapolate)
    capacity = engine.decoding_capacity(
        lengths, int(min(max(x.max_new_tokens for x in requests), room))
    )
    returned = sum(x.return_cache for x in requests) * engine.spec.whole_bytes(capacity)
    others = engine.spec.whole_bytes(int(before.sum())) + returned
    engine.require_memory(engine.batch_size or 1, capacity, host_bytes=others)


def _for_each(name: str, value: Any, prompts: int) -> list[Any]:
    if np.ndim(value) == 0:
        return [value] * prompts
    if len(value) != prompts:
        raise KvlabError(f"There are {len(value)} {name} for {prompts} prompts. Give one for each.")
    return list(value)


def _run(
    engine: Engine,
    requests: Sequence[Request],
    on_text: Callable[[int, str], None] | None,
    progress: bool,
) -> list[Result]:
    """Returns the requests' results in their order, and reports text and progress meanwhile."""
    index_of = {request: index for index, request in enumerate(requests)}
    counted, total, results = dict.fromkeys(requests, 0), 0, {}
    engine.submit(*requests)
    with progress_bar("Generating", sum(x.max_new_tokens for x in requests), progress) as show:
        for request, generated, text, result, *_ in engine.run():
            if result:
                results[request], generated = result, request.max_new_tokens
            total, counted[request] = total + generated - counted[request], generated
            show(total)
            if on_text and text:
                on_text(index_of[request], text)
    return [results[x] for x in requests]
