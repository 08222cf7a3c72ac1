"""From files to batches: readers, the indexed dataset, samples and the loader."""
