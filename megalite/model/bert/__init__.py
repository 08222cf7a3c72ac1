"""BERT (Devlin et al. 2019), and ESM-2, which is one of its forms."""
