"""Benchmark results as a bar chart."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from ..errors import EagerIREEError
from .report import one_line, speed_up
from .results import Row

# Names are text, whatever dollar signs they hold and whatever the user's matplotlibrc says.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
_COLORS = ("#7fb2e0", "#1f5fa8", "#a070b0", "#e0a050", "#5aa05a")
_LONGEST_LABEL = 60
_DPI, _MOST_PIXELS = 110, 60_000


def check_format(kind: str) -> None:
    """Draws an empty chart, since some of the formats that matplotlib lists need other programs."""
    try:
        draw([], {}, "", kind)
    except ImportError as error:
        raise EagerIREEError(f"charts need matplotlib ({error}): pip install matplotlib") from None
    except (ValueError, RuntimeError, KeyError, OSError):
        raise EagerIREEError(f"matplotlib cannot save a chart as {f'.{kind}'!r}: use .png, .svg or .pdf") from None


def _label(row: Row) -> str:
    name = one_line(row["name"])
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."


def draw(rows: Sequence[Row], series: dict[str, str], title: str, kind: str) -> bytes:
    """Each contender's speed-up, as a file of the format `kind`. `series` maps contenders to their labels."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if "torch" in row]
    series = {key: label for key, label in series.items() if any(key in row for row in rows)}
    inches, height = 1.6 + len(rows) * (0.12 + 0.16 * len(series)), 0.8 / max(len(series), 1)
    with matplotlib.rc_context(_PLAIN_TEXT), io.BytesIO() as image:
        figure = Figure(figsize=(8, inches), layout="constrained")
        axes = figure.subplots()
        for number, (key, label) in enumerate(series.items()):
            bars = [(i + number * height, speed_up(row, key)) for i, row in enumerate(rows) if key in row]
            places, lengths = zip(*bars)
            color = "#b0b7bf" if key == "inductor" else _COLORS[number % len(_COLORS)]
            drawn = axes.barh(places, lengths, height, label=label, color=color)
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks([i + 0.4 - height / 2 for i in range(len(rows))], [_label(row) for row in rows])
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("speed-up over eager PyTorch (higher is better)")
        figure.suptitle(textwrap.fill(one_line(title), 90), fontsize=10)
        if series:
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(image, format=kind, dpi=min(_DPI, _MOST_PIXELS / inches))
        return image.getvalue()
