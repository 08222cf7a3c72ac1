"""A released import path."""

from megalite.model.msa.collector import Collector
from megalite.nn.blocks import Dropout

__all__ = ["Collector", "Dropout"]
