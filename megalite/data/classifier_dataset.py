"""A released import path."""

from megalite.model.finetune.datasets import build_datasets

__all__ = ["build_datasets"]
