"""`kvlab eval reasoning`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table, print_traffic
from kvlab.errors import KvlabError, unknown
from kvlab.eval.reasoning_results import HEADINGS


def _use_as_defaults(context: Context, path: Path | None) -> None:
    if path is None:
        return
    from kvlab.configs.io import read_yaml

    flags = read_yaml(path)
    known = {str(parameter.name) for parameter in context.command.params}
    if stray := flags.keys() - known:
        raise KvlabError(f"{path}: {unknown('flag', min(stray), known)}")
    for key in ("policy", "budget"):
        if isinstance(flags.get(key), list):
            flags[key] = ",".join(map(str, flags[key]))
    context.default_map = flags | (
        {"data": [flags["data"]]} if isinstance(flags.get("data"), str) else {}
    )


def reasoning(
    *,
    data: Annotated[list[str], Option(help="A file of problems, or generated:sums. Repeatable.")],
    model: Annotated[str | None, Option(help="A Hugging Face name or a folder.")] = None,
    problems: groups.Problems,
    config: Annotated[
        Path | None,
        Option(callback=_use_as_defaults, is_eager=True, help="A YAML file of these flags."),
    ] = None,
    policy: Annotated[str, Option(help="Names, separated by commas.")] = "full",
    budget: Annotated[str | None, Option(help="Numbers, separated by commas.")] = None,
    settings: groups.PolicySettings,
    experts: groups.Experts,
    max_new_tokens: options.MaxNewTokens = 1024,
    sampling: groups.Sampling,
    prefill_chunk: options.PrefillChunk = None,
    out: Annotated[str | None, Option(help="Default: a folder under runs/.")] = None,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Measure pass@1, for each policy at each budget. The same command again resumes it.

    Example: kvlab eval reasoning --model M --data gsm8k.jsonl --policy full,h2o --budget 128,256
    """
    hosts.join()
    from kvlab.retention.base import sweep

    budgets = [] if budget is None else options.parse_numbers("--budget", budget)
    policies = sweep(options.parse_names(policy), budgets, **vars(settings))
    result = kvlab.reasoning(
        loading.load(model, mesh, experts.expert_slots) if model else None,
        data,
        policy=policies,
        max_new_tokens=max_new_tokens,
        prefill_chunk=prefill_chunk,
        out=out,
        **vars(problems),
        **vars(sampling),
        **vars(experts),
    )
    if common.json:
        print_json(result)
        return
    print_table(HEADINGS, [score.row() for score in result.scores])
    print(*result.notes(), *([f"Report: {result.report}"] if result.report else []), sep="\n")
    print_traffic(result.experts)
