"""Speed and memory, side by side with the peers. docs/benchmarks.md has the figures."""
