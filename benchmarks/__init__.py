"""Speed and memory, measured. `make bench` runs them; docs/benchmarks.md has the figures."""
