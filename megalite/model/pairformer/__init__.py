"""MSA Pairformer (Akiyama et al. 2025): a track of residues, and a track of pairs of columns."""
