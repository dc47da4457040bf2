import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from heap import WITH_FROZEN

from snugfit import garbage_collector
from snugfit.capture import aliases
from snugfit.garbage_collector import all_objects, fewer_collections, usual_collections

KEPT = []

# The finalizer of a dropped model closes files, which lets its threads run and end.
A_THREAD_ENDS_IN_EACH_COLLECTION = """
import faulthandler, gc, threading, time
from snugfit.garbage_collector import local_variables

faulthandler.dump_traceback_later(60, exit=True)

class Garbage:
    def __init__(self):
        self.cycle, self.stop = self, threading.Event()
        threading.Thread(target=self.stop.wait).start()

    def __del__(self):
        self.stop.set()
        time.sleep(0.002)

for new_objects in range(1, 40):
    gc.collect(0)
    Garbage()
    gc.set_threshold(gc.get_count()[0] + new_objects)
    local_variables()
    gc.set_threshold(700)
gc.collect()
"""


def test_frozen_objects_are_found_too(monkeypatch):
    KEPT.append(inner := [[]])
    gc.freeze()
    assert not any(item is inner[0] for item in all_objects())
    monkeypatch.setattr(garbage_collector, "_with_frozen", WITH_FROZEN)
    assert any(item is inner[0] for item in all_objects())


def test_the_collector_is_as_it_was_however_requests_overlap():
    before, one, other = gc.get_threshold(), fewer_collections(), fewer_collections()
    one.__enter__(), other.__enter__(), one.__exit__(None, None, None)
    assert gc.get_threshold()[0] > before[0]
    with usual_collections():
        assert gc.get_threshold() == before
    other.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_a_search_does_not_deadlock_with_a_collection():
    subprocess.run([sys.executable, "-c", A_THREAD_ENDS_IN_EACH_COLLECTION], check=True)


def test_a_search_does_not_break_a_tuple_that_another_thread_is_filling():
    has_begun, may_go_on = threading.Event(), threading.Event()

    def items():
        yield 1
        has_begun.set()
        may_go_on.wait()

    with ThreadPoolExecutor(1) as thread:
        filled = thread.submit(tuple, items())
        has_begun.wait()
        found = all_objects()
        may_go_on.set()
        assert filled.result() == (1,)
    assert any(item is filled for item in found)


def test_an_array_is_found_in_nested_tuples():
    nest = np.ones(1)
    array = weakref.ref(nest)
    for _ in range(10):
        nest = (nest, [])
    assert any(found is array() for found in aliases.reachable().arrays)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_search_keeps_nothing_alive_and_leaves_the_collector_as_it_was(is_enabled):
    gone = weakref.ref(kept := threading.Event())
    gc.enable() if is_enabled else gc.disable()
    try:
        aliases.reachable()
        del kept
        assert (gone(), gc.isenabled()) == (None, is_enabled)
    finally:
        gc.enable()
