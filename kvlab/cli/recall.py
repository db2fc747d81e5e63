"""`kvlab eval recall`: measures in-context recall on synthetic tasks."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_cache, print_json, print_table, print_traffic

_TASKS = (
    "The task: mqar (multi-query associative recall), palindrome, stack, needle, needle-multikey, "
    "needle-multivalue, needle-multiquery, needles-only, needles-only-uuid, quote, "
    "variable-tracking, common-words or frequent-words."
)
_HAYSTACK = "Hide the facts in this text instead of in filler: a file, a folder or a glob."
_QUERY_AGNOSTIC = "Cut the context to the budget before the question is read."


def recall(
    *,
    model: options.Model,
    task: Annotated[str, Option(help=_TASKS)],
    lengths: Annotated[str, Option(help="Sequence lengths in tokens, separated by commas.")],
    query_agnostic: Annotated[bool, Option("--query-agnostic", help=_QUERY_AGNOSTIC)] = False,
    haystack: Annotated[str | None, Option(help=_HAYSTACK)] = None,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    samples: Annotated[int, Option(help="Number of examples at each length.")] = 64,
    raw: options.Raw = False,
    extrapolate: options.Extrapolate = False,
    retention: groups.Retention,
    cache_dtype: options.CacheDtype = None,
    experts: groups.Offloading,
    prefill_chunk: options.PrefillChunk = None,
    seed: options.Seed = 0,
    batch_size: Annotated[int, Option(help="Number of examples in a batch.")] = 8,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Measure in-context recall at several sequence lengths, on synthetic tasks.

    Example: kvlab eval recall --model M --task needle --lengths 512,2048 --policy h2o --budget 128
    """
    from kvlab.data import ruler

    numbers = options.parse_numbers("--lengths", lengths)
    hosts.join()
    policy = retention.make()
    result = kvlab.recall(
        loading.load(model, mesh, experts),
        task,
        numbers,
        policy=policy,
        cache_dtype=cache_dtype,
        query_agnostic=query_agnostic,
        haystack=haystack,
        text_field=text_field,
        encoding=encoding,
        samples=samples,
        raw=raw,
        extrapolate=extrapolate,
        prefill_chunk=prefill_chunk,
        seed=seed,
        batch_size=batch_size,
        **experts.arguments(),
    )
    if common.json:
        print_json(result)
        return
    rows = [
        (f"{length:,}", f"{result.accuracy[length]:.1%}", "" if error is None else f"{error:.1%}")
        for length, error in result.standard_error.items()
    ]
    print_table(("Length", "Accuracy", "Standard error"), rows)
    if result.haystack:
        print(f"Haystack: {result.haystack}")
    if result.query_agnostic:
        print("Query-agnostic: the context is compressed before the question is read.")
    elif policy and task in ruler.TASKS:
        print("Query-aware: the context is compressed together with the question.")
    print_cache(result)
    print_traffic(result.experts)
