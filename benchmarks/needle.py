"""Needle accuracy under each policy that can cut a prompt. DynTS keeps all of it.

python -m benchmarks.needle HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER
"""

import argparse
from pathlib import Path

import kvlab
from benchmarks.results import Results
from kvlab.retention import make_policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--budget", type=int, default=128)
    parser.add_argument("--samples", type=int, default=16)
    args = parser.parse_args()
    results = Results(args.out / "needle.json", vars(args) | {"out": None})
    model = kvlab.load(args.model)

    def accuracy(name: str) -> dict[int, float]:
        policy = None if name == "full" else make_policy(name, budget=args.budget)
        return kvlab.recall(
            model, "needle", args.lengths, policy=policy, samples=args.samples
        ).accuracy

    for name in ("full", "streaming", "h2o", "snapkv", "rkv"):
        results.get(name, lambda: accuracy(name))  # noqa: B023


if __name__ == "__main__":
    main()
