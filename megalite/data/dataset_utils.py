"""Megatron-LM's import path."""

from megalite.model.bert.datasets import build_sentence_order_datasets as build_train_valid_test_datasets

__all__ = ["build_train_valid_test_datasets"]
