"""`kvlab eval recall`: measures in-context recall on synthetic tasks."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_cache, print_json, print_table, print_traffic

_TASKS = (
    "The task: mqar (multi-query associative recall), palindrome, stack, needle, needle-multikey, "
    "needle-multivalue, needle-multiquery, variable-tracking, common-words or frequent-words."
)


def recall(
    *,
    model: options.Model,
    task: Annotated[str, Option(help=_TASKS)],
    lengths: Annotated[str, Option(help="Sequence lengths in tokens, separated by commas.")],
    samples: Annotated[int, Option(help="Number of examples at each length.")] = 64,
    raw: options.Raw = False,
    retention: groups.Retention,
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
    numbers = options.parse_numbers("--lengths", lengths)
    hosts.join()
    policy = retention.make()
    result = kvlab.recall(
        loading.load(model, mesh, experts.expert_slots),
        task,
        numbers,
        policy=policy,
        samples=samples,
        raw=raw,
        prefill_chunk=prefill_chunk,
        seed=seed,
        batch_size=batch_size,
        **vars(experts),
    )
    if common.json:
        print_json(result)
        return
    rows = [
        (f"{length:,}", f"{result.accuracy[length]:.1%}", "" if error is None else f"{error:.1%}")
        for length, error in result.standard_error.items()
    ]
    print_table(("Length", "Accuracy", "Standard error"), rows)
    print_cache(result)
    print_traffic(result.experts)
