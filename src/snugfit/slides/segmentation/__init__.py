"""Segmentation of whole slides: `snugfit slides segment`."""
