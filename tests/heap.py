"""Keeps the libraries' millions of objects out of each collection and search for aliases."""

import gc

from snugfit import garbage_collector

WITH_FROZEN = garbage_collector._with_frozen


def freeze_libraries():
    gc.freeze()
    garbage_collector._with_frozen = lambda found, roots: found
