"""Fixtures and helpers for the tests of the engine, its telemetry and its regressions."""

import shutil

import gguf
import numpy as np
import pytest

from gpuready.engine.build import build
from gpuready.engine.models import open_source
from gpuready.engine.runner import Engine
from gpuready.project import Project

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


@pytest.fixture(scope="session")
def project(tmp_path_factory, share_builds):
    root = tmp_path_factory.getbasetemp() / "an engine's projéct"
    if not root.exists():  # each folder of tests has its own copy of this fixture
        root.mkdir()
        (root / "pyproject.toml").touch()
        share_builds(root, "references")
    return Project(root)


@pytest.fixture(scope="session")
def cpu(project):
    return Engine(build(project).path, timeout=120)


@pytest.fixture(scope="session")
def emulated(project):
    return Engine(build(project, "emulated").path, "emulated", timeout=120)


@pytest.fixture(scope="session")
def tiny(project):
    return open_source(project, "tiny")


@pytest.fixture
def command(project, gpuready, monkeypatch):
    """Runs the command line in that project."""
    monkeypatch.chdir(project.root)
    return gpuready


def json_of(command, *arguments):
    result = command(*arguments, "--json")
    assert result.code == 0, result.err
    return result.json


def logits_of(engine, mode, model, ids, **options):
    return engine.run(mode, model, ids, options, logits=True).checked().logits


def squared_error(found, expected):
    assert found.shape == expected.shape
    return float(np.sum((found - expected) ** 2) / np.sum(expected**2))


def rewrite(source, target, *, settings=None, tensors=None, architecture=None):
    """Copy a GGUF's settings and tensors with changes. None removes one; a tensor is an array, or
    raw bytes with their type."""
    reader = gguf.GGUFReader(source)
    name = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture or name)
    kept = {
        key.removeprefix(f"{name}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{name}.")
    }
    add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (kept | (settings or {})).items():
        if value is not None:
            add.get(type(value), writer.add_array)(f"{name}.{key}", value)
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for key, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
