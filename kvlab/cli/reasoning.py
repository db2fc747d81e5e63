"""`kvlab eval reasoning`."""

from typing import Annotated, Any

from typer import Context, Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table, print_traffic
from kvlab.errors import KvlabError, unknown
from kvlab.eval.reasoning_results import HEADINGS
from kvlab.io.files import as_path
from kvlab.io.records import field_name


def _use_as_defaults(context: Context, path: str | None) -> None:
    """Reads a YAML file of flags. Each value stays text, and is parsed as the flag's would be."""
    if path is None:
        return
    from kvlab.configs.io import read_yaml

    known = {
        field_name(name.lstrip("-")): flag
        for flag in context.command.params
        for name in (str(flag.name), *flag.opts)
    }
    stated = read_yaml(as_path(path), lambda key: None if key == "format_version" else str)
    defaults: dict[str, Any] = {}
    for key, value in stated.items():
        if key not in known:
            raise KvlabError(f"{path}: {unknown('flag', key[:80], known)}")
        name, values = str(known[key].name), value if isinstance(value, list) else [value]
        if name in defaults:
            raise KvlabError(f"{path}: {key!r} is set twice. Remove one.")
        if value is None:
            continue
        takes_several = known[key].multiple or name in ("policy", "budget")
        if not all(isinstance(x, str) for x in values) or (values is value and not takes_several):
            expected = "one value, or a list of values" if takes_several else "one value"
            raise KvlabError(f"{path}: {key} takes {expected}. Put text with brackets in quotes.")
        defaults[name] = values if known[key].multiple else ",".join(values)
    context.default_map = defaults


def reasoning(
    *,
    data: Annotated[list[str], Option(help="A file of problems, or generated:sums. Repeatable.")],
    model: Annotated[str | None, Option(help="A Hugging Face name or a folder.")] = None,
    problems: groups.Problems,
    config: Annotated[
        str | None,
        Option(callback=_use_as_defaults, is_eager=True, help="A YAML file of these flags."),
    ] = None,
    policy: Annotated[str, Option(help="Names, separated by commas.")] = "full",
    budget: Annotated[str | None, Option(help="Numbers, separated by commas.")] = None,
    settings: groups.PolicySettings,
    experts: groups.Offloading,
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
    budgets = [] if budget is None else options.parse_numbers("--budget", budget)
    hosts.join()
    from kvlab.retention.by_name import sweep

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
