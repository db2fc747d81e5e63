"""Prints each preset's parameter count and KV cache size by attention variant, in Markdown."""

import kvlab
from benchmarks.common.flags import Parser

PRESETS = ("tiny", "lrkv-128m", "lrkv-1.2b", "lrkv-6.3b")
VARIANTS = ("mha", "mqa", "gqa", "mla", "lrkv", "gdn", "kda", "gdn-h", "kimi-linear")


def cell(preset: str, variant: str) -> str:
    """Returns the parameter count, and the KV cache per token as a share of MHA's."""
    size, mha = (kvlab.model_size(kvlab.preset(preset, attention=x)) for x in (variant, "mha"))
    return (
        f"{size.params / 1e6:.4g}M ({size.cache_bytes_per_token / mha.cache_bytes_per_token:.1%})"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_size("--presets", list(PRESETS), "The table's columns.")
    presets = parser.parse_args().presets
    print("| Variant |", " | ".join(f"`{preset}`" for preset in presets), "|")
    print("|---" * (len(presets) + 1) + "|")
    for variant in VARIANTS:
        print(f"| `{variant}` |", " | ".join(cell(preset, variant) for preset in presets), "|")


if __name__ == "__main__":
    main()
