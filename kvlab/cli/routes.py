"""The commands for expert offloading: `train-routes`, `record-routes` and `replay-routes`."""

from typing import Annotated

from typer import Argument, Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table
from kvlab.cli.train import AcceptNewTokens

_HEADINGS = ("Policy", "Slots", "Hit ratio", "GB moved", "Modelled stall (s)", "Modelled time (s)")


def train_routes(
    *,
    model: options.Model,
    data: Annotated[
        list[str], Option(help="Text as for train, or a trace from record-routes. Repeatable.")
    ],
    out: Annotated[str, Option(help="Output folder for the recorded routes and the predictor.")],
    max_tokens: Annotated[int, Option(help="Read at most this many tokens of the text.")] = 100_000,
    epochs: Annotated[int, Option(help="Number of training passes over the routes.")] = 10,
    learning_rate: Annotated[float, Option(help="AdamW's learning rate.")] = 2e-3,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    expert_slots: options.ExpertSlots = None,
    seed: options.Seed = 0,
    accept_new_tokens: AcceptNewTokens = False,
    loading: groups.Loading,
    common: groups.Common,
) -> None:
    """Train ExpertFlow's predictor of which experts each token needs. Rerun the command to resume.

    Example: kvlab train-routes --model M --data text/ --max-tokens 50000 --out runs/routes
    """
    result = kvlab.train_routes(
        loading.load(model, experts=groups.Offloading(expert_slots)),
        options.one_or_several(data),
        out,
        max_tokens=max_tokens,
        epochs=epochs,
        learning_rate=learning_rate,
        text_field=text_field,
        encoding=encoding,
        expert_slots=expert_slots,
        seed=seed,
        accept_new_tokens=accept_new_tokens,
    )
    if common.json:
        print_json(result)
        return
    print(
        f"Held-out recall: {result.recall:.1%}. Always guessing the most frequent experts: "
        f"{result.frequent_recall:.1%}."
    )
    if result.early_router_recall is not None:
        print(f"The next layer's router, applied early: {result.early_router_recall:.1%}.")
    print(f"Saved in {result.out}")


def record_routes(
    *,
    model: options.Model,
    texts: groups.Prompts,
    out: Annotated[str, Option(help="The trace to write: a new .safetensors file.")],
    max_new_tokens: options.MaxNewTokens = 128,
    sampling: groups.Sampling,
    extrapolate: options.Extrapolate = False,
    batch_size: options.BatchSize = None,
    expert_slots: options.ExpertSlots = None,
    route_predictor: options.RoutePredictor = None,
    loading: groups.Loading,
    common: groups.Common,
) -> None:
    """Generate text, and record a trace of the experts that each token was routed to.

    Example: kvlab record-routes --model M --prompts prompts.txt --out routes.safetensors
    """
    prompts = texts.read()
    result = kvlab.record_routes(
        loading.load(model, experts=groups.Offloading(expert_slots)),
        prompts,
        out,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        expert_slots=expert_slots,
        route_predictor=route_predictor,
        extrapolate=extrapolate,
        **vars(sampling),
    )
    if common.json:
        print_json(result)
    else:
        print(f"Saved {result.tokens:,} tokens of {result.sequences:,} sequences in {result.out}")


def replay_routes(
    *,
    trace: Annotated[str, Argument(help="A trace file from record-routes.")],
    expert_slots: Annotated[
        str, Option(help="Expert cache sizes to try, in experts per layer, separated by commas.")
    ],
    expert_policy: Annotated[
        str | None, Option(help="Expert caching policies, separated by commas. Default: all.")
    ] = None,
    batch_size: Annotated[int, Option(help="Number of sequences decoded in one batch.")] = 1,
    expert_bytes: Annotated[
        int | None, Option(help="Size of one expert in bytes. Default: as recorded.")
    ] = None,
    link_gb_per_s: Annotated[float, Option(help="Host-to-device bandwidth in GB/s.")] = 25.0,
    layer_us: Annotated[
        float, Option(help="Latency of one layer's attention, in microseconds.")
    ] = 200.0,
    expert_us: Annotated[
        float, Option(help="Fixed latency of each expert that runs, in microseconds.")
    ] = 20.0,
    token_us: Annotated[
        float, Option(help="Added latency per token in an expert, in microseconds.")
    ] = 0.05,
    predictor_us: Annotated[
        float, Option(help="Latency of the route predictor, in microseconds.")
    ] = 200.0,
    common: groups.Common,
) -> None:
    """Simulate expert caches on a recorded trace, without the model or the hardware.

    Example: kvlab replay-routes routes.safetensors --expert-slots 4,8,16 --link-gb-per-s 12
    """
    result = kvlab.replay_routes(
        trace,
        options.parse_numbers("--expert-slots", expert_slots),
        expert_policy=None if expert_policy is None else options.parse_names(expert_policy),
        batch_size=batch_size,
        expert_bytes=expert_bytes,
        link_gb_per_s=link_gb_per_s,
        layer_us=layer_us,
        expert_us=expert_us,
        token_us=token_us,
        predictor_us=predictor_us,
    )
    if common.json:
        print_json(result)
        return
    rows = [
        (
            x.policy,
            str(x.slots),
            f"{x.hit_ratio:.1%}",
            *(
                f"{y:,.3f}"
                for y in (x.bytes_moved / 1e9, x.modelled_stall_seconds, x.modelled_seconds)
            ),
        )
        for x in result.runs
    ]
    print_table(_HEADINGS, rows)
