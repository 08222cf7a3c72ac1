"""A released import path."""

from megalite.model.aft.datasets import build_datasets, build_train_valid_test_datasets

__all__ = ["build_datasets", "build_train_valid_test_datasets"]
