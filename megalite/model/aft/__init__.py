"""The Attention Free Transformer (Zhai et al. 2021), as a causal language model."""
