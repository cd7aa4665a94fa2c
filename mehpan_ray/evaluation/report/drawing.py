"""The style of every figure."""

import io
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TEXT_COLOR, MUTED_COLOR, LINE_COLOR, HIGHER_RISK_COLOR, LOWER_RISK_COLOR = (
    "#1c2733",
    "#66727f",
    "#d5dae0",
    "#c2452d",
    "#1f6fb2",
)
WIDTH = 9.6  # inches
STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "text.parse_math": False,  # a code with dollar signs in it is text
    "svg.fonttype": "none",
    "svg.hashsalt": "mehpan",
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.06,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff2",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    **dict.fromkeys(["text.color", "axes.labelcolor"], TEXT_COLOR),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], MUTED_COLOR),
    **dict.fromkeys(["xtick.labelcolor", "ytick.labelcolor"], TEXT_COLOR),
}


def replace_control_characters(text: str) -> str:
    """Replace the characters that XML and HTML forbid, which a code, an id or a file name may hold, with U+FFFD."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def render_svg[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Make `draw` return SVG in STYLE, without changing a notebook's matplotlib settings."""

    @wraps(draw)
    def draw_svg(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> bytes:
        svg = io.StringIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text, not ours
            draw(*arguments, **keywords).savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return replace_control_characters(svg.getvalue()).encode()

    return draw_svg


def label_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    axes.spines["left"].set_visible(False)


def create_figure(height: float, marks: list[str]) -> Figure:
    """Return a figure that carries its marks (simulated, retrospective) wherever it is pasted."""
    figure = Figure(figsize=(WIDTH, height))
    if marks:
        figure.suptitle(", ".join(marks).upper(), x=0.995, ha="right", size=7.5, color=MUTED_COLOR)
    return figure
