"""From records to batches: the indexed dataset, samples and the loader."""
