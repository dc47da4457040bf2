import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without CUDA")


@pytest.fixture(autouse=True)
def children_import_what_the_tests_do(monkeypatch, pytestconfig):
    paths = map(str, pytestconfig.getini("pythonpath"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
