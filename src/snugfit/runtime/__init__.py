"""Runs a `Plan`: the allocator, the slower tiers, and the transfers between them."""
