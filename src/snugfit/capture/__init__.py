"""From an unmodified PyTorch model to a `Graph`. docs/design.md says how, and why this way."""
