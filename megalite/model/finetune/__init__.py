"""A BERT or ESM-2 encoder with a head that classifies each sequence."""
