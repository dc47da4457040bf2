"""Run these alone: they time things. docs/benchmarks.md has the method and the figures."""
