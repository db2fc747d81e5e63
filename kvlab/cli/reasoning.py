"""`kvlab eval reasoning`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import kvlab
from kvlab.cli import options
from kvlab.cli.output import print_json, print_table
from kvlab.errors import KvlabError, unknown
from kvlab.eval.reasoning_results import HEADINGS


def _use_as_defaults(context: Context, path: Path | None) -> None:
    if path is None:
        return
    from kvlab.configs.io import read_yaml

    flags = {key.replace("-", "_"): value for key, value in read_yaml(path).items()}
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
    data: Annotated[list[str], Option(help="A file of problems, or generated:sums. Repeatable.")],
    model: Annotated[str | None, Option(help="A Hugging Face name or a folder.")] = None,
    responses: options.Responses = None,
    config: Annotated[
        Path | None,
        Option(callback=_use_as_defaults, is_eager=True, help="A YAML file of these flags."),
    ] = None,
    policy: Annotated[str, Option(help="Names, separated by commas.")] = "full",
    budget: Annotated[str | None, Option(help="Numbers, separated by commas.")] = None,
    sinks: options.Sinks = None,
    window: options.Window = None,
    by_slot: options.BySlot = False,
    beyond_prompt: options.BeyondPrompt = False,
    predictor: options.Predictor = None,
    keep_share: options.KeepShare = None,
    answer_marker: options.AnswerMarker = None,
    limit: options.Limit = None,
    samples: options.Samples = 1,
    max_new_tokens: options.MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    instruction: options.Instruction = None,
    raw: options.Raw = False,
    prefill_chunk: options.PrefillChunk = None,
    out: Annotated[str | None, Option(help="Default: a folder under runs/.")] = None,
    tokenizer: options.Tokenizer = None,
    seed: options.Seed = 0,
    batch_size: options.Rows = 16,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Measure pass@1, for each policy at each budget. The same command again resumes it.

    Example: kvlab eval reasoning --model M --data gsm8k.jsonl --policy full,h2o --budget 128,256
    """
    options.join(coordinator, num_processes, process_id)
    from kvlab.retention.base import sweep

    budgets = [] if budget is None else [number.strip() for number in budget.split(",")]
    if not all(number.isdecimal() for number in budgets):
        raise KvlabError(f"--budget takes numbers such as 128,256, not {budget!r}.")
    policies = sweep(
        [name.strip() for name in policy.split(",")],
        [int(number) for number in budgets],
        sinks=sinks,
        window=window,
        by_slot=by_slot,
        beyond_prompt=beyond_prompt,
        predictor=predictor,
        keep_share=keep_share,
        answer_marker=answer_marker,
    )
    result = kvlab.reasoning(
        kvlab.load(model, dtype, tokenizer=tokenizer, mesh=mesh) if model else None,
        data,
        policy=policies,
        responses=responses,
        limit=limit,
        samples=samples,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        instruction=instruction,
        raw=raw,
        prefill_chunk=prefill_chunk,
        seed=seed,
        batch_size=batch_size,
        out=out,
    )
    if json:
        print_json(result)
        return
    print_table(HEADINGS, [score.row() for score in result.scores])
    print(*result.notes(), *([f"Report: {result.report}"] if result.report else []), sep="\n")
