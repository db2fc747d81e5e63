"""The `kvlab` back end for EleutherAI's lm-evaluation-harness.

`python -m kvlab.eval.harness` runs the harness's command line with this back end registered.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.checkpoints.models import load, with_plain_sampling
from kvlab.configs.cache_dtypes import cache_dtype_identity
from kvlab.configs.fields import check_counts
from kvlab.configs.plugins import import_plugins
from kvlab.data import chat, hub
from kvlab.errors import KvlabError, import_extra
from kvlab.eval.harness_generation import eos_texts, generate_answers, sampling_for
from kvlab.eval.harness_memory import MemoryRecord, task_of
from kvlab.eval.windows import budgets_by_length
from kvlab.inference.context import context_limit
from kvlab.inference.engine import Engine
from kvlab.inference.scoring import score_tokens
from kvlab.io.files import digest
from kvlab.io.records import parse_json
from kvlab.model.cache_spec import check_policy
from kvlab.model.decoder import Decoder
from kvlab.model.longrope import with_rope_factors
from kvlab.parallel.mesh import MeshLike
from kvlab.report.progress import progress_bar
from kvlab.report.provenance import shareable
from kvlab.retention import Policy, Retrieval, make_policy
from kvlab.retention.by_name import describe, former_identity

import_extra("lm_eval", "lm-eval")
from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text  # noqa: E402

_AUTOMATIC_BATCH = 8
_CONTINUE_HERE = "\ue000"  # a character that no template or text uses


@register_model("kvlab")
class KvlabLM(TemplateLM):
    """A harness model that tokenises, truncates and stops like the Hugging Face back end.

    Under a policy, a request's context is prefilled in full and cut to the budget, and each scored
    token sees only what was kept. Perplexity tasks decode the whole text. The results' `config` has
    the largest request's `cache_bytes`, also by task, and counts `truncated_requests` and
    `unfinished_thinking`.

    Args:
        pretrained: A model, or whatever `load` takes.
        policy: An eviction policy, or its name. Settings such as `budget` are keywords, or follow
            the name, as in "snapkv:pool=7". Put a setting that is named like another argument, such
            as `seed`, directly after the colon.
        max_length: Longer inputs are truncated on the left. By default, the model's context.
        think_end_token: A generation's answer follows this text or token. By default it follows
            any thinking in the usual tags or channels.
        enable_thinking: Short for that entry of `chat_template_args`.
        plugin: A module or .py file to import first, or a list of them, as for --plugin.
        device, max_batch_size, trust_remote_code: Accepted from the harness, and ignored.
        settings: The policy's settings, if it is given by name.
        Others: As for `load` and `generate`.
    """

    def __init__(
        self,
        pretrained: Decoder | str | Path,
        *,
        dtype: str | None = None,
        tokenizer: str | None = None,
        revision: str | None = None,
        add_bos_token: bool | None = None,
        rope_factors: str | None = None,
        chat_template_args: Mapping[str, Any] | str | None = None,
        enable_thinking: bool | None = None,
        plugin: str | Sequence[str] | None = None,
        batch_size: int | str = _AUTOMATIC_BATCH,
        max_length: int | None = None,
        extrapolate: bool = False,
        plain_sampling: bool = False,
        think_end_token: str | int | None = None,
        policy: Policy | str | None = None,
        cache_dtype: str | None = None,
        prefill_chunk: int | None = None,
        expert_slots: int | None = None,
        expert_policy: Any = None,
        route_predictor: Any = None,
        mesh: MeshLike | None = None,
        seed: int = 0,
        device: str | None = None,
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,
        expert_dtype: str | None = None,
        weight_dtype: str | None = None,
        base_model: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if settings and not isinstance(policy, str):
            raise KvlabError(
                f"Unknown argument {min(settings)!r}. If it is a policy's, name the policy."
            )
        import_plugins([plugin] if isinstance(plugin, str) else plugin)
        arguments = _template_arguments(chat_template_args, enable_thinking)
        policy = _named_policy(policy, settings) if isinstance(policy, str) else policy
        size = str(batch_size)  # the command line gives text, such as "4" or "auto:2"
        if not (size.isdecimal() or size.startswith("auto")):
            raise KvlabError(f"batch_size must be a whole number or auto, not {batch_size!r:.40}.")
        self.batch_size = int(size) if size.isdecimal() else _AUTOMATIC_BATCH
        check_counts(max_length=max_length or None)
        # The harness reads a revision such as 1000 as a number, and scripts often pass "main".
        self._revision = None if revision is None else str(revision)
        source = "A loaded model" if isinstance(pretrained, Decoder) else pretrained
        source = hub.at_revision(source, None if revision == "main" else self._revision)
        if not isinstance(pretrained, Decoder):
            on_host = expert_slots is not None
            pretrained = load(
                source,
                dtype,
                tokenizer=tokenizer,
                mesh=mesh,
                experts_on_host=on_host,
                expert_dtype=expert_dtype,
                weight_dtype=weight_dtype,
                base_model=base_model,
            )
        elif expert_dtype not in (None, pretrained.expert_dtype):
            raise KvlabError("This model is already loaded. Give expert_dtype to kvlab.load.")
        elif base_model or weight_dtype not in (None, pretrained.weight_dtype):
            named = "base_model" if base_model else "weight_dtype"
            raise KvlabError(f"This model is already loaded. Give {named} to kvlab.load.")
        if rope_factors is not None:
            pretrained = with_rope_factors(pretrained, rope_factors)
        self.engine = Engine.of(
            with_plain_sampling(pretrained) if plain_sampling else pretrained,
            policy=policy,
            cache_dtype=cache_dtype,
            batch_size=self.batch_size,
            prefill_chunk=prefill_chunk,
            extrapolate=extrapolate,
            expert_slots=expert_slots,
            expert_policy=expert_policy,
            route_predictor=route_predictor,
            mesh=mesh,
        )
        self.model, self.policy = self.engine.model, policy
        self.max_length = max_length or self.model.config.position_limit
        self._tokenizer = self.model.require_tokenizer().with_options(add_bos_token, arguments)
        self._add_bos, self._think_end, self._seed = add_bos_token, think_end_token, seed
        self._counts = {"truncated_requests": 0, "truncated_tokens": 0, "unfinished_thinking": 0}
        self._memory = MemoryRecord()
        self._tasks: list[str | None] = []  # of the requests that `loglikelihood` is answering

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        start = dict(self._tokenizer.special_tokens).get("bos_token")
        if (token := self.tok_encode(start, False)[0] if start else self.eot_token_id) is None:
            raise KvlabError("The tokenizer has no bos_token or eos_token to start from. Add one.")
        return token

    @property
    def tokenizer_name(self) -> str:
        return digest(self._tokenizer.to_dict())

    def get_model_info(self) -> dict[str, Any]:
        """Returns the settings, counts and cache sizes that the harness records."""
        settings = self._tokenizer.to_dict()
        return {
            "model_dtype": self.model.dtype,
            "model_revision": self._revision,
            "model_fingerprint": self.model.fingerprint(),
            **shareable(_described(self.policy)),
            "cache_dtype": cache_dtype_identity(self.engine.spec.cache_dtype),
            "expert_dtype": None,
            "weight_dtype": None,
            **self.model.rounding_settings(),
            "prefill_chunk": self.engine.prefill_chunk,
            "max_length": self.max_length,
            "extrapolate": self.engine.extrapolate,
            **self._counts,
            **self._memory.results(),
            "shared_bytes": self.engine.spec.shared_bytes,
            "add_bos_token": bool(self._tokenizer.added_ids[0]),
            "chat_template_args": settings.get("chat_template_args", {}),
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            self._memory.count_hits(cache_hook.dbdict)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: chat.Messages, add_generation_prompt: bool = True
    ) -> str:
        if not (template := self._tokenizer.chat_template):
            raise KvlabError("This model has no chat template. Leave out --apply_chat_template.")
        variables = self._tokenizer.template_variables
        if add_generation_prompt:
            return chat.render(template, chat_history, variables)
        *earlier, last = chat_history  # the model continues the last turn, so cut its end marker
        marked = [*earlier, {**last, "content": last["content"] + _CONTINUE_HERE}]
        return chat.render(template, marked, variables).rpartition(_CONTINUE_HERE)[0]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            start = dict(self._tokenizer.special_tokens).get("bos_token")
            add_special_tokens = not (start and string.startswith(start))
        if add_special_tokens and self._add_bos is not None:  # transformers then adds no EOS
            return self._tokenizer.added_ids[0] + self.tok_encode(string, False)
        return self._tokenizer.encode(string, add_special_tokens).tolist()

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[Any]:
        self._tasks = [*map(task_of, requests)]  # which the base class does not pass on
        try:
            return super().loglikelihood(requests, disable_tqdm)
        finally:
            self._tasks = []

    def _loglikelihood_tokens(
        self,
        requests: Sequence[Any],
        disable_tqdm: bool = False,
        decode_all: bool = False,
        tasks: Sequence[str | None] = (),
    ) -> list[Any]:
        def cut(context: list[int], continuation: list[int]) -> tuple[np.ndarray, np.ndarray]:
            if not (context and 0 < len(continuation) <= self.max_length):
                raise KvlabError(
                    f"Cannot score {len(continuation)} tokens after {len(context)}. Each needs at "
                    f"least one, and the continuation at most max_length = {self.max_length}."
                )
            whole = np.array((context + continuation)[-self.max_length - 1 :])
            start = 1 if decode_all else len(whole) - len(continuation)
            # Prefill is exact, so decode the first token too, unless that shifts the rounds.
            if not (self.engine.spec.is_exact or isinstance(self.policy, Retrieval)):
                start = max(start - 1, 1)
            return whole[:start], whole[start:]

        pairs = [cut(context, continuation) for _, context, continuation in requests]
        self._check_lengths(len(x) + len(y) - 1 for _, x, y in requests)
        fed = [len(x) + len(y) - 1 for x, y in pairs]
        # A perplexity window has no prompt, so a share is of the window.
        budgets = budgets_by_length(self.policy, fed) if decode_all and fed else None
        check_policy(self.model, self.policy, (len(x) for x, _ in pairs if budgets is None))
        tasks, scores = tasks or self._tasks or [None] * len(pairs), {}
        experts = self.engine.experts
        size = experts.rows_at_once(self.batch_size) if experts else self.batch_size
        with progress_bar("Scoring", len(pairs), not disable_tqdm) as show:
            for batch in _batches(fed, tasks, size):
                prompts, continuations = zip(*(pairs[index] for index in batch), strict=True)
                own = None if budgets is None else budgets[[fed[index] for index in batch]]
                found, usage = score_tokens(self.engine, prompts, continuations, own)
                self._memory.add(tasks[batch[0]], usage)
                for index, token_scores in zip(batch, found, strict=True):
                    key, *_, continuation = requests[index]
                    logprobs, is_greedy = (x[-len(continuation) :] for x in token_scores)
                    scores[index] = float(logprobs.sum(dtype=np.float64)), bool(is_greedy.all())
                    if key is not None:
                        self.cache_hook.add_partial("loglikelihood", key, scores[index])
                show(len(scores))
        return [scores[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            ):
                owners.append(index)
                windows.append((None, *utils.make_disjoint_window(window)))
        tasks, decode_all = [task_of(requests[x]) for x in owners], not self.engine.spec.is_exact
        found = self._loglikelihood_tokens(windows, disable_tqdm, decode_all, tasks)
        scores = [score for score, _ in found]
        return np.bincount(np.array(owners, int), scores, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[tuple[str | None, str], dict[int, str]] = {}
        for index, request in enumerate(requests):
            context, settings = request.args
            group = task_of(request), json.dumps(settings, sort_keys=True)
            groups.setdefault(group, {})[index] = context
        texts: dict[int, str] = {}
        for (task, settings), contexts in groups.items():
            texts |= self._generate(task, contexts, json.loads(settings), not disable_tqdm)
        for index, request in enumerate(requests):
            self.cache_hook.add_partial("generate_until", request.args, texts[index])
        return [texts[index] for index in range(len(requests))]

    def _generate(
        self, task: str | None, contexts: dict[int, str], given: Any, show: bool
    ) -> dict[int, str]:
        settings = normalize_gen_kwargs(given)
        sampling, new = sampling_for(self.model, settings, self._seed), settings["max_gen_toks"]
        if new >= self.max_length:
            raise KvlabError(
                f"max_gen_toks = {new} fills max_length = {self.max_length}. Lower it."
            )
        whole = {index: self.tok_encode(text) for index, text in contexts.items()}
        self._check_lengths(len(x) + new for x in whole.values())
        prompts = {index: tokens[new - self.max_length :] for index, tokens in whole.items()}
        answers, usage = generate_answers(
            self.engine, prompts, sampling, new, self._think_end, show
        )
        self._memory.add(task, usage)
        if unfinished := sum(x.follows_thinking and not x.text for x in answers.values()):
            self._counts["unfinished_thinking"] += unfinished
            logging.getLogger("kvlab").warning(
                "%d of %d generations gave no answer after thinking, with max_gen_toks = %d.",
                *(unfinished, len(answers), new),
            )
        stop = [*sampling.stop, *eos_texts(self._tokenizer)]
        return {i: postprocess_generated_text(x.text, stop, None) for i, x in answers.items()}

    def _check_lengths(self, needed: Iterable[int]) -> None:
        """Counts the requests that `max_length` truncates, and checks the model's own context."""
        lengths = list(needed)
        longest, extrapolate = max(lengths, default=0), self.engine.extrapolate
        if min(longest, self.max_length) > (limit := context_limit(self.model, extrapolate)):
            raise KvlabError(
                f"A request has {longest:,} tokens, and max_length = {self.max_length:,} is past "
                f"the model's context of {limit:,}. Lower max_length, or for a model with RoPE, "
                "add extrapolate=True."
            )
        if cut := [length - self.max_length for length in lengths if length > self.max_length]:
            self._counts["truncated_requests"] += len(cut)
            self._counts["truncated_tokens"] += sum(cut)
            logging.getLogger("kvlab").warning(
                "%d of %d contexts are truncated to fit max_length = %d, as the Hugging Face back "
                "end does, and lose up to %d tokens from their start. The results record this.",
                *(len(cut), len(lengths), self.max_length, max(cut)),
            )


def _batches(lengths: Sequence[int], tasks: Sequence[str | None], size: int) -> list[list[int]]:
    """Returns batches of indices, each within one task, since a batch has one cache size."""
    by_task: dict[str | None, list[int]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        by_task.setdefault(tasks[index], []).append(index)
    size = min(size, max(map(len, by_task.values()), default=1))
    batches = [x[n : n + size] for x in by_task.values() for n in range(0, len(x), size)]
    # The longest go first, so that a lack of memory shows early. Repeats save compiling a shape.
    return [x + x[-1:] * (size - len(x)) for x in sorted(batches, key=lambda x: -lengths[x[0]])]


def _template_arguments(given: Any, enable_thinking: bool | None) -> Any:
    """Merges `enable_thinking` into the chat template arguments, which may be JSON text."""
    given = parse_json(given, Path("chat_template_args")) if isinstance(given, str) else given
    if not isinstance(enable_thinking, bool | None):
        raise KvlabError(f"enable_thinking must be True or False, not {enable_thinking!r:.40}.")
    if enable_thinking is None or not isinstance(given, Mapping | None):
        return given
    return {**(given or {}), "enable_thinking": enable_thinking}


def _named_policy(name: str, settings: dict[str, Any]) -> Policy | None:
    """Builds a policy, and rejoins "NAME:KEY=VALUE,KEY=VALUE", which the harness cuts at commas."""
    if ":" not in name:
        return make_policy(name, **settings)
    plain = {key: x for key, x in settings.items() if isinstance(x, str | int | float)}
    rest = {key: x for key, x in settings.items() if key not in plain}
    return make_policy(",".join([name, *(f"{key}={x}" for key, x in plain.items())]), **rest)


def _described(policy: Policy | None) -> dict[str, Any]:
    """Adds to a policy's settings a hash that also covers any predictor's weights."""
    described = describe(policy)
    if policy is not None:
        described["policy_settings"]["hash"] = digest(former_identity(policy))
    return described


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
