"""`nox -s wheels`, with real pip and a folder of small wheels for its index."""

import os

import pytest

from gpuready.base.errors import UserError
from gpuready.hardware import wheels
from standins.wheels import STACK, wheel

OURS = wheel(
    "gpuready", "1", requires=["dill", "numpy", "ipython", "tomli; python_version < '3.11'"]
)
INDEX = [
    wheel("trl", STACK["trl"], requires=["transformers", "vllm; extra == 'vllm'"]),
    wheel("bitsandbytes", STACK["bitsandbytes"], requires=["torch"]),
    wheel("datasets", STACK["datasets"], requires=["multiprocess", "pyarrow"]),
    wheel("multiprocess", "1", requires=["dill<2"]),
    *(wheel("dill", version) for version in "12"),
]


def test_it_gathers_one_version_of_all_that_the_image_lacks(tmp_path, monkeypatch):
    for item in (OURS, *INDEX):
        (tmp_path / item.filename).write_bytes(item.content)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    size = wheels.gather(tmp_path / OURS.filename, tmp_path / "out", "3.12")
    wanted = (OURS, *INDEX[:-1])
    assert {file.name for file in (tmp_path / "out").iterdir()} == {w.filename for w in wanted}
    assert size == sum(len(item.content) for item in wanted)
    with pytest.raises(UserError, match="holds wheels already"):
        wheels.gather(tmp_path / OURS.filename, tmp_path / "out", "3.12")
