"""`generate`: checks and tokenises its prompts, runs the engine, and reports what it measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.configs.fields import check_count, check_counts, check_seed
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.inference.context import answer_room
from kvlab.inference.engine import Engine, Finished
from kvlab.inference.prefixes import prefix_of
from kvlab.inference.prompts import Prompt
from kvlab.inference.sampling import sampler_for
from kvlab.inference.scheduler import Request
from kvlab.inference.text import Output, Transcript, stop_conditions
from kvlab.inference.usage import CacheUsage
from kvlab.model.cache import Cache, concatenate
from kvlab.model.decoder import Decoder
from kvlab.offload.expert_cache import with_expert_cache
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy
from kvlab.retention.by_name import describe
from kvlab.retention.definition import check_number

_SHOWN = 8  # outputs, in a notebook


@dataclass(frozen=True)
class Generation:
    """The result of `generate`: one output per prompt, the KV cache's size and the throughput."""

    outputs: list[Output]
    peak_cache_tokens: int  # the most filled slots in any row and layer, in decoding
    peak_cache_bytes: int  # KV cache allocated for a whole batch during decoding
    prefill_cache_bytes: int  # KV cache allocated during prefill
    decode_tokens_per_s: float | None  # without prefill and compiling; None if no step ran
    experts: Traffic | None = None  # with `expert_slots`
    prompt_tokens: Sequence[np.ndarray] = field(default=(), repr=False, compare=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False, compare=False)
    cache_bytes: int = 0  # that the longest sequence needed at its peak, without padding
    policy: str = "full"
    budget: float | None = None
    policy_settings: dict[str, Any] = field(default_factory=dict)
    cache: Cache | None = field(default=None, repr=False, compare=False)  # with `return_cache`
    cache_dtype: str | None = None  # None: the model's own

    def _repr_html_(self) -> str:
        """Renders the outputs, shading each token by the share of layers and heads that kept it."""
        text_of: Any = self.tokenizer.token_text if self.tokenizer else "{} ".format
        parts = []
        for prompt, output in zip(self.prompt_tokens[:_SHOWN], self.outputs, strict=False):
            if output.kept_share is None:
                parts.append(display.paragraph(output.text or str(output.tokens)))
            else:
                texts = map(text_of, [*prompt.tolist(), *output.tokens])
                parts.append(display.shaded(zip(texts, [*output.kept_share, 1], strict=False)))
        if len(self.outputs) > _SHOWN:
            parts.append(display.paragraph(f"… and {len(self.outputs) - _SHOWN:,} more."))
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
        prompts: Texts, lists of chat messages or lists of token ids, of any lengths.
        policy: A KV cache eviction policy, such as `kvlab.H2O(budget=256)`.
        cache_dtype: Quantises the KV cache, to "int8", "k8v4" or "int4".
        document: Is read once, and cut to the policy's budget before any prompt is seen. Each
            prompt is then a question on it.
        cache: Continues from an earlier result's cache, which is left as it is and brings its own
            policy and dtype. A text is the user's next turn. One row serves all prompts.
        return_cache: Keeps each prompt's row, with its last token, as the result's `cache`.
        max_new_tokens: One limit, or one for each prompt.
        extrapolate: Goes past the context that the model states. Without it a longer prompt or
            document is refused, and an answer stops there with the `finish_reason` "context".
        logprobs: Gives the model's own log-probability of each new token.
        raw: Continues texts as they are, even if the model has a chat template.
        temperature, top_k, top_p, repetition_penalty: By default those of `config.sampling`.
            Temperature 0 is greedy. Giving top_k or top_p to a greedy model samples at 1.
        stop: Strings that end a row, beside those of `config.sampling`.
        ignore_eos: Goes on past the model's stop tokens and stop strings.
        seed, streams: A prompt's random numbers depend only on the seed and its stream, which
            is by default its place in the list.
        batch_size: How many rows decode at once, by default all. A row that ends takes the next
            prompt. Equal prompts that follow each other share one prefill.
        prefill_chunk: Prefills this many tokens at a time, which bounds prefill's memory.
            A policy then evicts between chunks.
        expert_slots: Offloads the experts to the host, and caches this many per layer on device.
        expert_policy: Chooses the cached experts, such as "lru". It never changes the output.
        route_predictor: For "expertflow": the folder that `train_routes` wrote.
        mesh: Such as "tensor=4". By default, wherever the model is.
        on_text: Called with a prompt's index and each new piece of its text.
        progress: Counts tokens on standard error. A row that stops early counts in full.
    """
    check_seed(seed)
    check_cache_dtype(cache_dtype)
    check_counts(batch_size=batch_size, prefill_chunk=prefill_chunk)
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        raise KvlabError("There is no prompt. Give at least one.")
    limits = _for_each("max_new_tokens", max_new_tokens, len(prompts))
    for limit in set(limits):
        check_count("max_new_tokens", limit)
    streams = _for_each(
        "streams", range(len(prompts)) if streams is None else streams, len(prompts)
    )
    for stream in streams:
        check_count("Each stream", stream, least=0)
        check_number("Each stream", stream, 0, 2**32 - 1)
    model, experts = with_expert_cache(model, mesh, expert_slots, expert_policy, route_predictor)
    stop, stop_tokens = stop_conditions(model, stop, ignore_eos)
    sampler = sampler_for(
        model,
        stop_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
    )
    prefix = prefix_of(
        model, prompts, policy, cache_dtype, document, cache, raw, prefill_chunk, extrapolate
    )
    prefix.check_lengths(model, prefill_chunk, return_cache, extrapolate)
    prefix.check_history(sampler)
    start, document_bytes = prefix.read(model, prefill_chunk, experts)
    requests = [
        Request(
            index,
            x,
            limits[index],
            streams[index],
            Transcript(model.tokenizer, x.tolist(), stop),
            prefix.rows[index],
            answer_room(model, start.policy, length, extrapolate),
        )
        for index, (x, length) in enumerate(zip(prefix.prompts, prefix.lengths, strict=True))
    ]
    size = min(batch_size or len(requests), len(requests))
    size = experts.rows_at_once(size) if experts else size
    with progress_bar("Generating", sum(limits), progress) as show:
        report = _reporter(show, on_text)
        engine = Engine(
            model, start, sampler, seed, prefill_chunk, experts, return_cache, report, bool(on_text)
        )
        finished = [x for ended in engine.run(requests, size) for x in ended]
    finished.sort(key=lambda x: x.request.index)
    usage = CacheUsage.peak(x.usage for x in finished)
    kept = None
    if return_cache:
        kept = concatenate([x.cache for x in finished if x.cache])
        kept = prefix.with_replies(model, kept, start, [x.output for x in finished])
    return Generation(
        [x.output if logprobs else replace(x.output, logprobs=None) for x in finished],
        usage.tokens,
        usage.peak_cache_bytes,
        max(engine.prefill_bytes, document_bytes),
        _tokens_per_second(finished),
        experts.traffic if experts else None,
        [*map(engine.history, requests)],
        model.tokenizer,
        usage.cache_bytes,
        cache=kept,
        cache_dtype=start.dtype,
        **describe(start.policy),
    )


def _for_each(name: str, value: Any, prompts: int) -> list[Any]:
    if np.ndim(value) == 0:
        return [value] * prompts
    if len(value) != prompts:
        raise KvlabError(f"There are {len(value)} {name} for {prompts} prompts. Give one for each.")
    return list(value)


def _reporter(
    show: Callable[[int], None], on_text: Callable[[int, str], None] | None
) -> Callable[[Request], None]:
    counted, total = dict[int, int](), 0

    def report(request: Request) -> None:
        nonlocal total
        done = request.max_new_tokens - request.remaining
        total, counted[request.index] = total + done - counted.get(request.index, 0), done
        show(total)
        if on_text and (text := request.transcript.unshown(final=not request.remaining)):
            on_text(request.index, text)

    return report


def _tokens_per_second(finished: Sequence[Finished]) -> float | None:
    seconds = sum(x.request.seconds for x in finished)
    return sum(x.request.decoded for x in finished) / seconds if seconds else None
