"""Each preset's parameters and cache in every variant, as a Markdown table."""

import kvlab

PRESETS = ("tiny", "lrkv-128m", "lrkv-1.2b", "lrkv-6.3b")
VARIANTS = ("mha", "mqa", "gqa", "mla", "lrkv", "gdn", "kda", "gdn-h", "kimi-linear")


def cell(preset: str, variant: str) -> str:
    size, mha = (kvlab.model_size(kvlab.preset(preset, attention=x)) for x in (variant, "mha"))
    return (
        f"{size.params / 1e6:.4g}M ({size.cache_bytes_per_token / mha.cache_bytes_per_token:.1%})"
    )


if __name__ == "__main__":
    print("| Variant |", " | ".join(f"`{preset}`" for preset in PRESETS), "|")
    print("|---" * (len(PRESETS) + 1) + "|")
    for variant in VARIANTS:
        print(f"| `{variant}` |", " | ".join(cell(preset, variant) for preset in PRESETS), "|")
