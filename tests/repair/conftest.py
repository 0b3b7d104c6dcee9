import os
import shutil

import pytest

from standins.warm_pip import WarmPip
from standins.wheels import Environment


@pytest.fixture(scope="session")
def pip_server():
    server = WarmPip()
    yield server
    server.close()


@pytest.fixture
def warm_pip(request, pip_server, monkeypatch):
    """Given False, pip starts as it does in the product."""
    if getattr(request, "param", True):
        pip_server.serve(monkeypatch)


@pytest.fixture
def environment(tmp_path_factory):
    """Always in the same folder, so that one pip server does for every test."""
    folder = tmp_path_factory.getbasetemp() / "an env"
    shutil.rmtree(folder, ignore_errors=True)
    return Environment(folder)


@pytest.fixture(autouse=True)
def without_flushing_disks(monkeypatch):
    """No test cuts the power, and a flush waits for all that other programs have written."""
    monkeypatch.setattr(os, "sync", lambda: None)
