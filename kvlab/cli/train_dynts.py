"""`kvlab train-dynts`."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import options
from kvlab.cli.output import print_json


def train_dynts(
    model: options.Model,
    data: Annotated[str, Option(help="A file of problems, or generated:sums.")],
    out: Annotated[str, Option(help="The folder for the traces, labels and predictor.")],
    responses: options.Responses = None,
    answer_marker: options.AnswerMarker = None,
    limit: options.Limit = None,
    samples: options.Samples = 1,
    max_tokens: options.MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    instruction: options.Instruction = None,
    raw: options.Raw = False,
    epochs: Annotated[int, Option(help="Passes over the labels.")] = 15,
    learning_rate: Annotated[float, Option(help="Of AdamW.")] = 5e-4,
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
    """Train DynTS's importance predictor for a model. The same command again resumes it.

    Example: kvlab train-dynts --model M --data gsm8k.jsonl --limit 500 --out runs/predictor
    """
    options.join(coordinator, num_processes, process_id)
    result = kvlab.train_dynts(
        kvlab.load(model, dtype, tokenizer=tokenizer, mesh=mesh),
        data,
        out,
        responses=responses,
        answer_marker=answer_marker,
        limit=limit,
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        instruction=instruction,
        raw=raw,
        epochs=epochs,
        learning_rate=learning_rate,
        seed=seed,
        batch_size=batch_size,
    )
    if json:
        print_json(result)
        return
    print(
        f"{result.usable_traces:,} of {result.traces:,} traces were usable, and "
        f"{result.without_gold:,} rows had no gold answer.\n"
        f"Held out: rank correlation {result.rank_correlation:.3f}, top-20% recall "
        f"{result.top_recall:.1%}. By position alone: {result.by_position.rank_correlation:.3f} "
        f"and {result.by_position.top_recall:.1%}.\nSaved in {result.out}"
    )
