"""Text generation: batches prompts, runs the decode loop, and measures memory and throughput."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.configs import io
from kvlab.configs.fields import check_counts, check_seed
from kvlab.configs.sampling import SamplingConfig
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.inference import budgeted
from kvlab.inference.budgeted import BudgetedCache
from kvlab.inference.loop import Decoding, choose_next, decode_until, halt
from kvlab.inference.offloaded_loop import decode_offloaded
from kvlab.inference.prompts import Prompt, encode, read_prompts
from kvlab.inference.text import Output, Transcript
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.decoder import Decoder
from kvlab.offload.expert_cache import ExpertCache, with_expert_cache
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy

_STEPS_BETWEEN_LOOKS = 8  # for stop strings, which only the host can see
_STEPS_BETWEEN_REPORTS = 64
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
    raw: bool = False,
    max_new_tokens: int = 128,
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
        raw: Continues texts as they are, even if the model has a chat template.
        temperature, top_k, top_p, repetition_penalty: By default those of `config.sampling`.
            Temperature 0 is greedy. Giving top_k or top_p to a greedy model samples at 1.
        stop: Strings that end a row.
        ignore_eos: Goes on past the model's stop tokens.
        seed, streams: A prompt's random numbers depend only on the seed and its stream, which
            is by default its place in the list.
        batch_size: How many prompts decode together. By default, all.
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
    check_counts(max_new_tokens=max_new_tokens, batch_size=batch_size, prefill_chunk=prefill_chunk)
    model, experts = with_expert_cache(model, mesh, expert_slots, expert_policy, route_predictor)
    stop = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(x, str) and x for x in stop) or (stop and model.tokenizer is None):
        raise KvlabError("Each stop must be a string that is not empty, and needs a tokenizer.")
    encoded = [
        encode(model, prompt, raw)
        for prompt in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    if not encoded:
        raise KvlabError("There is no prompt. Give at least one.")
    if len(streams := range(len(encoded)) if streams is None else streams) != len(encoded):
        raise KvlabError(f"There are {len(streams)} streams for {len(encoded)} prompts.")
    model.check_length(max(map(len, encoded)) + max_new_tokens - 1)
    budgeted.check_policy(model, policy, map(len, encoded))
    sampling = _sampling(
        model,
        (() if ignore_eos else model.stop_tokens) + _special_tokens_among(stop, model),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
    )
    job = _Job(
        model,
        policy,
        sampling,
        max_new_tokens,
        stop,
        seed,
        streams,
        prefill_chunk,
        on_text,
        experts,
    )
    size = batch_size or len(encoded)
    size = experts.rows_at_once(size) if experts else size
    outputs: list[Output] = []
    with progress_bar("Generating", len(encoded) * max_new_tokens, progress) as show:
        for first in range(0, len(encoded), size):
            outputs += job.run(encoded[first : first + size], first, show if progress else None)
            show(len(outputs) * max_new_tokens)
    speed = job.decoded / job.seconds if job.decoded else None
    return Generation(
        outputs,
        job.peak_tokens,
        job.peak_bytes,
        job.prefill_bytes,
        speed,
        experts.traffic if experts else None,
        encoded,
        model.tokenizer,
    )


def _sampling(
    model: Decoder, stop_tokens: tuple[int, ...], **choices: float | None
) -> SamplingConfig:
    given = io.given(choices)
    if model.config.sampling.temperature == 0 and given.keys() & {"top_k", "top_p"}:
        given.setdefault("temperature", 1.0)
    config = io.resolve(model.config, {"sampling": given}).sampling
    return dataclasses.replace(config, stop_tokens=stop_tokens)


def _special_tokens_among(stop: list[str], model: Decoder) -> tuple[int, ...]:
    """Returns the ids of stop strings that are special tokens, which detokenising drops."""
    if model.tokenizer is None:
        return ()
    encoded = (model.tokenizer.encode(text, add_special_tokens=False).tolist() for text in stop)
    return tuple(ids[0] for ids in encoded if len(ids) == 1 and not model.tokenizer.decode(ids))


def _kept_shares(kept: BudgetedCache) -> list[list[float]]:
    per_slot = [layer_stats.per_slot for layer_stats in kept.stats.values()]
    positions = np.concatenate([fetch(x.parts["position"])[:, :, 0] for x in per_slot], axis=1)
    rows = zip(positions, fetch(per_slot[0].lengths), fetch(kept.cache.next_position), strict=True)
    return [(np.bincount(x[:, :n].ravel(), minlength=fed) / len(x)).tolist() for x, n, fed in rows]


@dataclass
class _Job:
    """The settings of one `generate` call, and its measurements over all batches."""

    model: Decoder
    policy: Policy | None
    sampling: SamplingConfig
    max_new_tokens: int
    stop: list[str]
    seed: int
    streams: Sequence[int]
    prefill_chunk: int | None
    on_text: Callable[[int, str], None] | None
    experts: ExpertCache | None
    peak_tokens: int = 0
    peak_bytes: int = 0
    prefill_bytes: int = 0
    decoded: int = 0
    seconds: float = 0.0

    def run(
        self, prompts: list[np.ndarray], first: int, show: Callable[[int], None] | None
    ) -> list[Output]:
        rows = [Transcript(self.model.tokenizer, p.tolist(), self.stop) for p in prompts]
        state = self._start(prompts, first)
        stride = _STEPS_BETWEEN_REPORTS if show else self.max_new_tokens
        stride = 1 if self.on_text else _STEPS_BETWEEN_LOOKS if self.stop else stride
        for count in (*range(stride, self.max_new_tokens, stride), self.max_new_tokens):
            state = self._decode(state, count)
            for index, row in enumerate(rows):
                tokens = np.asarray(state.tokens)[index, : np.asarray(state.counts)[index]]
                row.update(tokens, int(tokens[-1]) in self.sampling.stop_tokens)
                if self.on_text and (text := row.unshown(final=count == self.max_new_tokens)):
                    self.on_text(first + index, text)
            if show:
                show(first * self.max_new_tokens + count * len(rows))
            if all(stopped := [row.stopped for row in rows]):
                break
            state = halt(state, np.array(stopped))
        self.decoded += int(fetch(state.counts).sum()) - len(rows)
        kept = state.kept
        peak = max(int(kept.peak), int(budgeted.filled(self.model, kept)))
        self.peak_tokens = max(self.peak_tokens, peak)
        self.peak_bytes = max(self.peak_bytes, kept.cache.nbytes)
        if self.policy is None:
            return [row.output for row in rows]
        return [
            dataclasses.replace(row.output, answer_evicted=bool(lost), kept_share=share)
            for row, lost, share in zip(
                rows, fetch(kept.lost_answer), _kept_shares(kept), strict=True
            )
        ]

    def _start(self, prompts: list[np.ndarray], first: int) -> Decoding:
        """Prefills the prompts, samples the first tokens, and compiles the decode loop."""
        batch, new = len(prompts), round_up(self.max_new_tokens, 32)
        logits, kept, reading = read_prompts(
            self.model, prompts, new, self.prefill_chunk, self.policy, self.experts
        )
        self.prefill_bytes = max(self.prefill_bytes, reading)
        seen = None
        if self.sampling.repetition_penalty != 1:
            seen = jnp.array([np.isin(np.arange(logits.shape[1]), prompt) for prompt in prompts])
        state = Decoding(
            kept,
            tokens=jnp.zeros((batch, new), jnp.int32),
            counts=jnp.zeros(batch, jnp.int32),
            running=jnp.ones(batch, bool),
            finite=jnp.array(True),
            keys=jax.vmap(jax.random.fold_in, (None, 0))(
                jax.random.key(self.seed), jnp.array(self.streams[first : first + batch])
            ),
            seen=seen,
        )
        state = choose_next(state, logits, self.sampling)
        state = self._until(state, 0)
        return jax.block_until_ready(state)

    def _until(self, state: Decoding, count: int) -> Decoding:
        inputs = (self.model, state, count, self.sampling, self.policy)
        return decode_offloaded(*inputs, self.experts) if self.experts else decode_until(*inputs)

    def _decode(self, state: Decoding, count: int) -> Decoding:
        started = time.perf_counter()
        state = self._until(state, count)
        if not state.finite:
            raise KvlabError(
                f"The logits for new token {np.max(state.counts)} are NaN or infinite. Check the "
                "model's weights, or try --dtype float32."
            )
        self.seconds += time.perf_counter() - started
        return state
