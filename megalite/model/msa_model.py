"""A released import path."""

from megalite.nn.token_stage import extended_attention_mask as bert_extended_attention_mask

__all__ = ["bert_extended_attention_mask"]
