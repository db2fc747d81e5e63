"""Helpers that all plots share: a colour per method, figure layout, and SVG, PNG and PDF output."""

import base64
import io
import zlib
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from kvlab.io.files import write_bytes
from kvlab.report.sharing import shareable

_COLOURS = {
    "mha": "#444444",
    "mqa": "#e69f00",
    "gqa": "#56b4e9",
    "mla": "#009e73",
    "lrkv": "#d55e00",
    "local-global": "#8c510a",
    "gdn-h": "#cc79a7",
    "kimi-linear": "#7b3fb5",
    "gdn": "#882255",
    "kda": "#999933",
    "full": "#444444",
    "streaming": "#e69f00",
    "h2o": "#56b4e9",
    "snapkv": "#009e73",
    "rkv": "#cc79a7",
    "dynts": "#d55e00",
    "learned": "#7b3fb5",
    "tova": "#999933",
    "keydiff": "#882255",
    "expected-attention": "#8c510a",
    "random": "#999999",
    "lru": "#444444",
    "history": "#e69f00",
    "prefetch-all": "#56b4e9",
    "early-router": "#009e73",
    "expertflow": "#d55e00",
    "perfect": "#bbbbbb",
    "kvlab": "#0072b2",
    "xla": "#999999",
    "fla": "#d55e00",
    "fla, bounded gate": "#e69f00",
    "cuDNN": "#009e73",
}


def colour(method: str) -> Any:
    """Returns a method's colour, which is the same in every plot."""
    others = mpl.colormaps["tab20b"]
    return _COLOURS.get(method) or others(zlib.crc32(method.encode()) % others.N)


def panels(count: int, width: float = 5, stacked: bool = False) -> tuple[Figure, list[Any]]:
    """Returns a figure with a row or column of axes, without touching pyplot's global state."""
    rows, columns = (count, 1) if stacked else (1, count)
    figure = Figure(figsize=(width * columns, 3.8 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
        ax.set_axisbelow(True)
    return figure, axes


def svg(figure: Figure) -> str:
    """Returns the figure as an <svg> element. Text becomes paths, so no label can be markup."""
    text = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "path"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def write_png(figure: Figure, path: Path) -> None:
    write_bytes(path, _png(figure))


def write_pdf(figure: Figure, path: Path, subject: str) -> None:
    """Writes a PDF file with TrueType fonts, since publishers refuse Matplotlib's Type 3."""
    content = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format="pdf", metadata={"Subject": subject, "CreationDate": None})
    write_bytes(path, content.getvalue())


def img(figure: Figure) -> str:
    """Returns the figure as an <img> element with an embedded PNG, for a notebook."""
    data = base64.b64encode(_png(figure)).decode()
    return f'<img src="data:image/png;base64,{data}" style="max-width: 100%">'


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    return image.getvalue()


def plain(text: str) -> str:
    """Returns a `shareable` label that Matplotlib neither parses as math nor leaves out."""
    text = shareable(text)
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def page(template: str, **content: Any) -> str:
    """Renders an HTML template, with every value escaped and `shareable`.

    The filter `e` keeps a value's paths, and `safe` keeps its markup too.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kvlab.report"),
        autoescape=True,
        finalize=lambda x: x if hasattr(x, "__html__") else shareable(str(x)),
    )
    return templates.get_template(template).render(**content)
