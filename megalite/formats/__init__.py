"""Users' files to records: alignments, sequences, tables, text and structures."""
