"""What every picture shares. matplotlib is optional, and is imported only here."""

import io
from typing import Any

from megalite.messages import require


def new_figure(width: float, height: float) -> Any:
    require("matplotlib", "plots").rcParams["text.parse_math"] = False  # names are the user's, dollar signs and all
    return require("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def colors(name: str, missing: str) -> Any:
    return require("matplotlib", "plots").colormaps[name].with_extremes(bad=missing)


def render(figure: Any, kind: str = "png") -> bytes:
    figure.savefig(picture := io.BytesIO(), format=kind, dpi=110, bbox_inches="tight")
    return picture.getvalue()
