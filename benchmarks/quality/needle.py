"""Measures needle-in-a-haystack accuracy under each policy that evicts prompt tokens.

    python -m benchmarks.quality.needle HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

DynTS is left out, because it keeps the whole prompt.
"""

import functools
from pathlib import Path

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.quality.recall_training import plot_accuracy
from kvlab.report import plots
from kvlab.retention import make_policy

POLICIES = ["full", "streaming", "h2o", "snapkv", "rkv"]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--budget", type=int, default=128)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_size("--policies", POLICIES, "The policies to score.")
    args = parser.parse_args()
    settings = {key: x for key, x in vars(args).items() if key != "policies"} | {"out": None}
    results = Results(args.out / "needle.json", settings)
    model = kvlab.load(args.model)

    def accuracy(name: str) -> dict[int, float]:
        policy = None if name == "full" else make_policy(name, budget=args.budget)
        return kvlab.recall(
            model, "needle", args.lengths, policy=policy, samples=args.samples
        ).accuracy

    figure, (ax,) = plots.panels(1)
    for name in args.policies:
        plot_accuracy(ax, name, results.get(name, functools.partial(accuracy, name)))
    ax.set_title(f"One needle, budget {args.budget}; {results.hardware}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    plots.write_png(figure, results.path.with_suffix(".png"))


if __name__ == "__main__":
    main()
