"""`megalite evaluate`: a protein model on many inputs, beside the classical methods."""
