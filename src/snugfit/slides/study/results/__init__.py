"""Predictions, heat maps, figures and reports."""
