import gc

from heap import ALL_OBJECTS

KEPT = []


def test_frozen_objects_are_found_too():
    KEPT.append(inner := [[]])
    gc.freeze()
    assert not any(item is inner[0] for item in gc.get_objects())
    assert any(item is inner[0] for item in ALL_OBJECTS())
