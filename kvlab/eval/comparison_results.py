"""The results of `compare`, and their wording as a table and a note."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kvlab.report import display

DEFAULT_VARIANTS = "mha,mqa,gqa,mla,lrkv,local-global,gdn-h,kimi-linear"
HEADINGS = ("Variant", "Loss", "Parameters", "Cache B/token", "State B", "Decode tokens/s")


@dataclass(frozen=True)
class VariantResult:
    """One attention variant's validation loss, size and decode throughput."""

    val_loss: float  # nats per token; the mean over seeds
    val_loss_std: float | None  # None with one seed
    val_losses: list[float]
    params: int
    cache_bytes_per_token: int
    state_bytes: int
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`: each variant's measurements, and the path of the HTML report."""

    variants: dict[str, VariantResult]
    note: str
    hardware: str
    report: Path
    cache_dtype: str | None = None  # None: the model's own

    def _repr_html_(self) -> str:
        return display.framed(self.report)

    def table(self) -> list[tuple[str, ...]]:
        return [HEADINGS, *self.rows()]

    def rows(self) -> list[tuple[str, ...]]:
        """Returns one formatted table row per variant, in the order of `HEADINGS`."""
        return [
            (
                name,
                f"{v.val_loss:.3f}"
                + ("" if v.val_loss_std is None else f" ± {v.val_loss_std:.3f}"),
                f"{v.params:,}",
                f"{v.cache_bytes_per_token:,}",
                f"{v.state_bytes:,}",
                f"{v.decode_tokens_per_s:,.0f}",
            )
            for name, v in self.variants.items()
        ]


def ranking_note(variants: Mapping[str, VariantResult]) -> str:
    """Returns a note on whether the best variant's lead exceeds the spread between seeds."""
    best = min(variants, key=lambda name: variants[name].val_loss)
    losses = variants[best].val_losses
    if len(losses) == 1:
        return "One seed is too few to rank the variants by loss. Use --seeds 3 to see the spread."
    note = f"Losses are the mean ± the standard deviation of {len(losses)} seeds."
    close = [n for n, v in variants.items() if n != best and min(v.val_losses) <= max(losses)]
    if close:
        return f"{note} {best} is lowest, but its range overlaps with {', '.join(close)}."
    return f"{note} {best} is lowest, with no overlap of seeds." if len(variants) > 1 else note
