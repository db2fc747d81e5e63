"""`kvlab eval perplexity`."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import options
from kvlab.cli.output import print_json


def perplexity(
    model: options.Model,
    data: Annotated[str, Option(help="A text or JSONL file, a folder, a glob or tfds:NAME.")],
    context: Annotated[int | None, Option(help="Window size. Default: up to 1,024.")] = None,
    max_tokens: Annotated[int | None, Option(help="Read only this many tokens.")] = None,
    text_field: Annotated[str, Option(help="Of JSONL and TFDS records.")] = "text",
    split: Annotated[str, Option(help="Of a TFDS dataset.")] = "test",
    data_dir: options.DataDir = None,
    policy: options.Policy = "full",
    budget: options.Budget = None,
    sinks: options.Sinks = None,
    window: options.Window = None,
    by_slot: options.BySlot = False,
    beyond_prompt: options.BeyondPrompt = False,
    predictor: options.Predictor = None,
    keep_share: options.KeepShare = None,
    answer_marker: options.AnswerMarker = None,
    tokenizer: options.Tokenizer = None,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Score text in consecutive windows.

    Example: kvlab eval perplexity --model openai-community/gpt2 --data speech.txt
    """
    options.join(coordinator, num_processes, process_id)
    from kvlab.retention import make_policy

    chosen = make_policy(
        policy,
        budget=budget,
        sinks=sinks,
        window=window,
        by_slot=by_slot,
        beyond_prompt=beyond_prompt,
        predictor=predictor,
        keep_share=keep_share,
        answer_marker=answer_marker,
    )
    result = kvlab.perplexity(
        kvlab.load(model, dtype, tokenizer=tokenizer, mesh=mesh),
        data,
        policy=chosen,
        context=context,
        max_tokens=max_tokens,
        batch_size=batch_size,
        text_field=text_field,
        split=split,
        data_dir=data_dir,
    )
    if json:
        print_json(result)
    else:
        print(
            f"Perplexity {result.perplexity:.3f} over {result.tokens:,} tokens in windows of "
            f"{result.context:,}, with {result.cache_bytes_per_token:,} cache bytes per token."
        )
