"""Keeps the libraries' millions of objects out of each collection and search for aliases."""

import gc

from snugfit import system

ALL_OBJECTS = system.all_objects


def freeze_libraries():
    gc.freeze()
    system.all_objects = lambda *_: gc.get_objects()
