import gc

from heap import ALL_OBJECTS

from snugfit import system

KEPT = []


def test_frozen_objects_are_found_too():
    KEPT.append(inner := [[]])
    gc.freeze()
    assert not any(item is inner[0] for item in gc.get_objects())
    assert any(item is inner[0] for item in ALL_OBJECTS())


def test_the_collector_is_as_it_was_however_requests_overlap():
    before, one, other = gc.get_threshold(), system.fewer_collections(), system.fewer_collections()
    one.__enter__(), other.__enter__(), one.__exit__(None, None, None)
    assert gc.get_threshold()[0] > before[0]
    with system.usual_collections():
        assert gc.get_threshold() == before
    other.__exit__(None, None, None)
    assert gc.get_threshold() == before
