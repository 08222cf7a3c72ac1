"""What every picture shares. matplotlib is optional, and is imported only here."""

import io
from typing import TYPE_CHECKING

import numpy as np

from megalite.messages import require

if TYPE_CHECKING:
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    require("matplotlib", "plots").rcParams["text.parse_math"] = False  # names are the user's, dollar signs and all
    return require("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def make_colormap(name: str, missing: str) -> "Colormap":
    return require("matplotlib", "plots").colormaps[name].with_extremes(bad=missing)


def render(figure: "Figure", kind: str = "png") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=110, bbox_inches="tight")
    return picture.getvalue()


def decode_png(png: bytes) -> np.ndarray:
    """`[height, width, 4]`, from 0 to 1."""
    return require("matplotlib.image", "plots").imread(io.BytesIO(png))
