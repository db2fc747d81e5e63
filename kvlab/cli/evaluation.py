"""The commands that evaluate a model: `eval perplexity`, `eval recall` and `eval reasoning`."""

from functools import partial
from typing import Any

import kvlab
from kvlab.cli import flags, inputs, parsing
from kvlab.cli.command import REQUIRED, Flag, Values, command
from kvlab.cli.output import print_cache, print_table, print_traffic

_SOURCE = [flags.TEXT_FIELD, flags.ENCODING, flags.SPLIT.but(default="test"), flags.DATA_DIR]
_POLICIES = flags.POLICY.but(
    help="Eviction policies, separated by commas. Settings may follow a name, as in "
    "snapkv:pool=7,interval=4,h2o."
)
_BUDGETS = Flag(
    "--budget",
    str,
    "KV cache budgets, in tokens or as shares, separated by commas.",
    parse=parsing.parse_budgets,
)
_CONFIG = Flag(
    "--config",
    str,
    "A YAML file of these flags, such as experiments/dynts-paper.yaml.",
    before_others=parsing.read_defaults,
)


def _show_perplexity(result: Any, values: Values) -> None:
    windows = ", beside the sliding windows" if values.model.config.windowed_layers else ""
    print(
        f"Perplexity {result.perplexity:.3f} over {result.tokens:,} tokens in windows of "
        f"{result.context:,}, with {result.cache_bytes_per_token:,} KV cache bytes per token"
        f"{windows}."
    )
    print(f"Loss: {_with_error(result.loss, result.loss_standard_error)}")
    if result.kl is not None:
        origin = values.reference or "the full KV cache"
        kl_text = _with_error(result.kl, result.kl_standard_error)
        print(f"KL divergence from {origin}: {kl_text}")
    if result.budget_share:
        print(f"Each window's budget is {result.budget_share:g} of its length. The longest:")
    print_cache(result)
    print_traffic(result.experts)


def _with_error(nats: float, error: float | None) -> str:
    return f"{nats:.4g} nats per token" + (
        "." if error is None else f", standard error {error:.2g}."
    )


@command(
    _show_perplexity,
    model=[flags.MODEL, *flags.LOADING, flags.EXTRAPOLATE],
    data=[Flag("--data", list[str], flags.DATA_HELP, REQUIRED), *_SOURCE],
    scoring=[
        flags.CONTEXT,
        Flag("--max-tokens", int, "Read only this many tokens."),
        Flag(
            "--only-full-windows",
            bool,
            "Join short documents, and drop a long one's short last window.",
            False,
        ),
        Flag(
            "--kl",
            bool,
            "Also give the KL divergence from this model with a full, exact KV cache.",
            False,
        ),
        Flag(
            "--reference",
            str,
            "Give the KL divergence from this other model. It must share the tokenizer. "
            "--weight-dtype does not apply to it.",
        ),
        flags.BATCH_SIZE,
    ],
    cache=flags.CACHE,
    offloading=flags.OFFLOADING,
    devices=flags.DEVICES,
)
def perplexity(values: Values) -> Any:
    """Measure perplexity on text, in consecutive windows.

    Example: kvlab eval perplexity --model openai-community/gpt2 --data speech.txt
    """
    from kvlab.configs import io
    from kvlab.data.sources import find_source

    values.take(*_SOURCE)
    reading = {name: getattr(values, name) for name in ("text_field", "encoding", "split")}
    settings = io.from_dict({"data": reading | {"tfds_dir": values.data_dir}})
    source = find_source(values.data, settings.data)
    source.check()  # before a model is downloaded
    inputs.join_hosts(values)
    policy = inputs.eviction_policy(values)
    # These belong to --model. The reference is exact, and names its own revision as NAME@REVISION.
    unset = dict.fromkeys(("revision", "base_model", "weight_dtype", "expert_dtype"))
    reference = inputs.load_model(values, source=values.reference, experts_on_host=False, **unset)
    model = inputs.load_model(values)
    result = kvlab.perplexity(model, **values.rest(data=source, policy=policy, reference=reference))
    values.model = model  # for `_show_perplexity`
    return result


def _show_recall(result: Any, values: Values) -> None:
    from kvlab.data import ruler

    rows = [
        (f"{length:,}", f"{result.accuracy[length]:.1%}", "" if error is None else f"{error:.1%}")
        for length, error in result.standard_error.items()
    ]
    print_table(("Length", "Accuracy", "Standard error"), rows)
    if result.haystack:
        print(f"Haystack: {result.haystack}")
    if result.query_agnostic:
        print("Query-agnostic: the context is compressed before the question is read.")
    elif result.policy != "full" and values.task in ruler.TASKS:
        print("Query-aware: the context is compressed together with the question.")
    print_cache(result)
    print_traffic(result.experts)


@command(
    _show_recall,
    model=[flags.MODEL, *flags.LOADING, flags.EXTRAPOLATE],
    task=[
        Flag(
            "--task",
            str,
            "The task: mqar (multi-query associative recall), palindrome, stack, needle, "
            "needle-multikey, needle-multivalue, needle-multiquery, needles-only, "
            "needles-only-uuid, quote, variable-tracking, common-words or frequent-words.",
            REQUIRED,
        ),
        Flag(
            "--lengths",
            str,
            "Sequence lengths in tokens, separated by commas.",
            REQUIRED,
            parse=partial(parsing.parse_numbers, "--lengths"),
        ),
        Flag("--samples", int, "Number of examples at each length.", 64),
        Flag(
            "--query-agnostic",
            bool,
            "Cut the context to the budget before the question is read.",
            False,
        ),
        Flag(
            "--haystack",
            str,
            "Hide the facts in this text instead of in filler: a file, a folder or a glob.",
        ),
        flags.TEXT_FIELD,
        flags.ENCODING,
        flags.RAW,
        flags.SEED,
    ],
    cache=flags.CACHE,
    offloading=flags.OFFLOADING,
    batching=[
        flags.BATCH_SIZE.but(help="Number of examples in a batch.", default=8),
        flags.PREFILL_CHUNK,
    ],
    devices=flags.DEVICES,
)
def recall(values: Values) -> Any:
    """Measure in-context recall at several sequence lengths, on synthetic tasks.

    Example: kvlab eval recall --model M --task needle --lengths 512,2048 --policy h2o --budget 128
    """
    inputs.join_hosts(values)
    policy = inputs.eviction_policy(values)
    return kvlab.recall(inputs.load_model(values), **values.rest(policy=policy))


def _show_reasoning(result: Any, values: Values) -> None:
    from kvlab.eval.reasoning_results import BYTE_HEADINGS, HEADINGS, PAIRED_HEADINGS, byte_row

    print_table(HEADINGS, [score.row() for score in result.scores])
    if paired := result.paired_rows():
        print_table(PAIRED_HEADINGS, paired)
    if values.model:
        print_table(BYTE_HEADINGS, [byte_row(score) for score in result.scores])
    print(*result.notes(), *([f"Report: {result.report}"] if result.report else []), sep="\n")
    print_traffic(result.experts)


@command(
    _show_reasoning,
    problems=[*flags.PROBLEMS, _CONFIG],
    model=[
        Flag("--model", str, "A Hugging Face name or a folder."),
        *flags.LOADING,
        flags.EXTRAPOLATE,
    ],
    sampling=[flags.MAX_NEW_TOKENS.but(default=1024), *flags.SAMPLING],
    cache=[_POLICIES, _BUDGETS, *flags.POLICY_SETTINGS, flags.CACHE_DTYPE],
    offloading=flags.OFFLOADING,
    batching=[flags.ANSWERS_AT_ONCE, flags.PREFILL_CHUNK],
    devices=flags.DEVICES,
    output=[Flag("--out", str, "The run folder. Default: one under runs/.")],
)
def reasoning(values: Values) -> Any:
    """Measure pass@1, for each policy at each budget. The same command again resumes it.

    Example: kvlab eval reasoning --model M --data gsm8k.jsonl --policy full,h2o --budget 128,256
    """
    inputs.join_hosts(values)
    from kvlab.retention.by_name import split_policies, sweep

    values.take(_CONFIG, _BUDGETS)
    settings = values.take(*flags.POLICY_SETTINGS)
    policies = sweep(split_policies(values.policy), values.budget or [], **settings)
    model = inputs.load_model(values)
    return kvlab.reasoning(
        model, **values.rest(policy=policies, model_name=inputs.model_name(values))
    )
