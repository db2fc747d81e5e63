"""Times loading a document's saved KV cache, against reading the document again.

    python -m benchmarks.speed.saved_cache HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Both are timed after a first call, so neither compiles, and the files are in the page cache. Loading
includes verifying every byte, and the check against the model.
"""

import tempfile
from pathlib import Path
from typing import Any

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.timing import time_interleaved
from kvlab.model.cache import Cache, record_for, record_of
from kvlab.model.decoder import Decoder


def measure(model: Decoder, tokens: int, rounds: int, folder: Path) -> dict[str, Any]:
    """Returns the seconds to read, to save and to load, and whether the answers are the same."""
    tokenizer = model.require_tokenizer()
    lines = "".join(f"Locker {n} opens with {n * 7919 % 10007}.\n" for n in range(tokens))
    text = tokenizer.decode(tokenizer.encode(lines)[:tokens].tolist())
    kvlab.save(cache := kvlab.read_document(model, text), folder)

    def load() -> Cache:
        record_for(model, loaded := kvlab.load_cache(folder))
        return loaded

    work = {
        "read": lambda: kvlab.read_document(model, text),
        "save": lambda: kvlab.save(cache, folder),
        "load": load,
    }
    seconds = time_interleaved(work, rounds, round_seconds=0)
    first, second = (
        kvlab.generate(model, "\nWhat opens locker 3?", cache=x, max_new_tokens=8).outputs
        for x in (cache, load())
    )
    return {
        "tokens": int(record_of(cache).fed[0]),
        "file_bytes": sum(x.stat().st_size for x in folder.iterdir()),
        "seconds": seconds,
        "ratio": seconds["read"] / seconds["load"],
        "equal": first == second,
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--tokens", 7500, "Tokens in the document, without the chat template's.")
    parser.add_size("--rounds", 3, "Timings of each, whose median counts.")
    args = parser.parse_args()
    results = Results(args.out / "saved_cache.json", {"model": args.model, "rounds": args.rounds})
    model = kvlab.load(args.model)
    with tempfile.TemporaryDirectory(dir=args.out) as folder:
        results.get(
            str(args.tokens), lambda: measure(model, args.tokens, args.rounds, Path(folder))
        )


if __name__ == "__main__":
    main()
