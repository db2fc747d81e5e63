"""Turns the rows of `benchmarks.accelerator` into a Markdown table and a figure."""

from pathlib import Path
from typing import Any

from benchmarks.common.jobs import has_failed
from benchmarks.common.results import Results

FULL_CACHE = "Full bf16 cache, largest batch"


def _timed(results: Results) -> dict[str, Any]:
    return {name: x for name, x in results.rows.items() if "seconds" in x and x.get("passed", True)}


def _roofline(row: dict[str, Any]) -> float:
    return max(row.get("memory_floor", 0), row.get("arithmetic_floor", 0))


def failures(results: Results) -> dict[str, str]:
    """Returns why rows failed. Tuning tries sizes that may not fit, so its rows do not count."""
    return {
        name: row.get("failure", "its result is wrong")
        for name, row in results.rows.items()
        if has_failed(row) and not name.startswith(("tune ", "together"))
    }


def table(results: Results) -> str:
    shrink, interpreted = results.settings["shrink"], results.settings["interpret"]
    title = results.hardware + f", with sizes divided by {shrink}" * (shrink > 1) + "."
    title += " **Interpreted, so these times mean nothing.**" * bool(interpreted)
    checks = [x.get("passed", False) for n, x in results.rows.items() if n[:6] == "check " and x]
    checked = [f"{sum(checks)} of {len(checks)} kernel checks passed."] * bool(checks)
    failed = [f"- **Failed:** {name}: `{why}`" for name, why in failures(results).items()]
    parts = [title], _saving(results), _rounds(results), checked, _times(results), failed
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _saving(results: Results) -> list[str]:
    """Gives the whole decode steps, each against the full cache's."""
    rows = {name: row for name, row in results.rows.items() if "tokens_per_s" in row}
    if not rows:
        return []
    first, full = next(iter(rows.values())), results.rows.get(FULL_CACHE, {}).get("tokens_per_s")
    lines = [
        f"{first['model']}, random weights of {first['weight_bytes'] / 1e9:.3g} GB, "
        f"{first['context']:,} tokens of context.\n",
        f"| Cache | Batch | Cache, GB | {first['peak_of']}, GB | Tokens/s | Over the full cache |",
        "|---|---|---|---|---|---|",
    ]
    for name, x in rows.items():
        sizes = f"{x['batch']} | {x['cache_bytes'] / 1e9:.3g} | {x['peak_bytes'] / 1e9:.3g}"
        ratio = f"{x['tokens_per_s'] / full:.2f}×" if full else ""
        lines.append(f"| {name} | {sizes} | {x['tokens_per_s']:,.0f} | {ratio} |")
    notes = dict.fromkeys(x for row in rows.values() for x in row["warnings"])
    return lines + [f"\nWhile these ran: {note}" for note in notes]


def _rounds(results: Results) -> list[str]:
    """Gives the parts of a round over a full cache, and the speed-up that follows from them."""
    if not (row := next((x for x in results.rows.values() if "rounds" in x), None)):
        return []
    parts = ["plain step", "choosing", "draft step", "pass"]
    lines = [
        f"Llama 1B's shapes, {row['context']:,} tokens of context, and a budget of "
        f"{row['budget']:,}. The plain step has its cache on the device.\n",
        "| Policy | Rows | "
        + " | ".join(f"{x.capitalize()}, ms" for x in parts)
        + " | Tokens a round, assumed | Speed-up, modelled |",
        "|---" * 8 + "|",
    ]
    for name, x in row["rounds"].items():
        times = " | ".join(f"{1e3 * x['seconds'][part]:.3g}" for part in parts)
        lines.append(f"| {name} | {x['rows']} | {times} | {x['gained']:g} | {x['speed_up']:.2f}× |")
    return lines


def _times(results: Results) -> list[str]:
    """Gives each row's first contender, and the others' times as multiples of its."""
    lines = ["| Work | Of | ms | Roofline over that | Others' time over that |", "|---" * 5 + "|"]
    for name, row in _timed(results).items():
        (first, own), *others = row["seconds"].items()
        share = f"{_roofline(row) / own:.0%}" if _roofline(row) else ""
        ratios = ", ".join(f"{other} {seconds / own:.2f}" for other, seconds in others)
        name += f", {row['context']:,} tokens" if "context" in row else ""
        lines.append(f"| {name} | {first} | {1e3 * own:.3g} | {share} | {ratios} |")
    return lines if _timed(results) else []


def draw(results: Results, path: Path) -> None:
    """Plots each implementation's time as a multiple of the roofline."""
    from kvlab.report import plots

    if not (timed := {name: row for name, row in _timed(results).items() if "differences" in row}):
        return
    figure, (ax,) = plots.panels(1, width=8)
    figure.set_figheight(1.5 + 0.26 * len(timed))
    for contender in dict.fromkeys(x for row in timed.values() for x in row["seconds"]):
        places, ratios = zip(
            *(
                (i, row["seconds"][contender] / _roofline(row))
                for i, row in enumerate(timed.values())
                if contender in row["seconds"]
            ),
            strict=True,
        )
        ax.scatter(ratios, places, label=contender, color=plots.colour(contender))
    ax.set_yticks(range(len(timed)), list(timed))
    ax.set(
        xscale="log",
        xlabel="Time as a multiple of the roofline",
        title=results.hardware,
    )
    ax.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    plots.write_png(figure, path)
