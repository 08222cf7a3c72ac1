"""A BERT, an ESM-2 or an MSA Transformer with a head for classes, numbers, many labels or a label a residue."""
