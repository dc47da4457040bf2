"""Encoders, and the model that pools their features into one prediction."""
