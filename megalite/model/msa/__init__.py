"""The MSA Transformer (Rao et al. 2021)."""
