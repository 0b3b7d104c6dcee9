import os
from pathlib import Path

import pytest

from gpuready.machine.target import read_setup_record
from gpuready.project import Project

REPOSITORY = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def torch_python():
    """An interpreter with torch and the training stack. The test process itself has neither."""
    python = os.environ.get("GPUREADY_TEST_PYTHON") or read_setup_record(Project(REPOSITORY)).get(
        "python"
    )
    if not python:
        pytest.fail("no torch to test with: run `invoke setup`, or set GPUREADY_TEST_PYTHON")
    return Path(python)
