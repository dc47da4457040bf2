"""Patch features that are cached, in the HDF5 layout of CLAM and TRIDENT."""
