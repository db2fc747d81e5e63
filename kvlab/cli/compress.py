"""`kvlab compress`: converts a pretrained model to one with a smaller KV cache."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json
from kvlab.cli.train import AcceptNewTokens


def compress(
    *,
    model: options.Model,
    cache_ratio: Annotated[
        float, Option(help="Largest KV cache size allowed, as a fraction of the original's.")
    ],
    out: Annotated[str, Option(help="The run folder to write.")],
    data: Annotated[
        list[str] | None,
        Option(help=f"{options.DATA_HELP} Default: only text that the model samples."),
    ] = None,
    sampled_share: Annotated[
        float | None,
        Option(
            help="Share of the text that the model samples itself. Default: 0.75 beside --data."
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="Attention to convert to: lrkv (low-rank KV), lrkv-values (which keeps whole "
            "keys), mla (multi-head latent), gqa (grouped-query), or hybrid and hybrid-kda (linear "
            "attention in most layers). Default: the best that reaches the ratio without slowing "
            "decoding."
        ),
    ] = None,
    ranks: Annotated[
        str | None,
        Option(
            help="How lrkv allocates ranks across layers: uniform, greedy (default) or learned. "
            "Without --method, it chooses lrkv."
        ),
    ] = None,
    steps: Annotated[
        int, Option(help="Steps of distillation from the original model. 0 skips it.")
    ] = 0,
    calibration_tokens: Annotated[int, Option(help="Number of tokens to calibrate on.")] = 16_384,
    context: Annotated[
        int | None, Option(help="Sequence length in tokens. Default: up to 1,024.")
    ] = None,
    encoding: Annotated[str | None, Option(help=options.ENCODING_HELP)] = None,
    settings: options.Settings = None,
    loading: groups.Loading,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    extrapolate: options.Extrapolate = False,
    accept_new_tokens: AcceptNewTokens = False,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Shrink the KV cache of a multi-head or grouped-query model. Rerun the command to resume.

    Example: kvlab compress --model openai-community/gpt2 --data text/ --cache-ratio 0.5 --out small
    """
    from kvlab.configs.io import combine

    changes = options.parse_settings(settings)
    combine(changes, {"train.steps": steps or None, "train.batch_size": batch_size})  # validates
    hosts.join()
    result = kvlab.compress(
        loading.load(model, mesh),
        options.one_or_several(data),
        cache_ratio=cache_ratio,
        method=method,
        ranks=ranks,
        steps=steps,
        calibration_tokens=calibration_tokens,
        sampled_share=sampled_share,
        context=context,
        batch_size=batch_size,
        encoding=encoding,
        settings=changes,
        seed=seed,
        out=out,
        extrapolate=extrapolate,
        accept_new_tokens=accept_new_tokens,
    )
    if common.json:
        print_json(result)
        return
    print(
        f"As {result.method}, the KV cache is {result.cache_ratio:.1%} of the original's: "
        f"{result.cache_bytes_per_token:,} bytes per token.\n"
        f"A decode step takes {result.step_flops_ratio:.2f} times the original's arithmetic, at "
        f"{result.model.config.position_limit:,} tokens.\n"
        f"Held-out KL divergence from the original: {result.kl:.4f} nats per token."
    )
    print("By kind of text:", ", ".join(f"{x} {kl:.4f}" for x, kl in result.kl_by_text.items()))
    for side, by_layer in result.ranks.items():
        is_whole = (result.method, side) == ("lrkv-values", "key_rank")
        print(f"{side}:", "whole" if is_whole else by_layer)
    if result.method.startswith("hybrid"):
        variants = enumerate(result.model.config.layer_variants)
        print("Softmax layers kept:", [i for i, x in variants if x not in ("gdn", "kda")])
    if result.linear_layers:
        print(f"These layers use linear attention, and are unchanged: {result.linear_layers}")
    print(f"Saved in {result.out}")
