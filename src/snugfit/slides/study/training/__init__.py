"""Starts a run, and trains its models."""
