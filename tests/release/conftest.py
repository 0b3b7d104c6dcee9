import json

import pytest

from release import interface


@pytest.fixture(scope="session")
def released():
    return json.loads((interface.HERE / "interface.json").read_text(encoding="utf-8"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder: a project that the release prepared, trained and exported."""
    root = interface.unpack(interface.read_archive("project"), tmp_path / "project")
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def as_released(released):
    """Asserts that an answer has all that the release's had. It may have more."""

    def compare(name, result):
        then, now = released["answers"][name], interface.describe_answer(result.code, result.json)
        assert now["exit_code"] == then["exit_code"], result.out + result.err
        assert {key: result.json.get(key) for key in then["values"]} == then["values"]
        for part in ("checks", "fields"):
            assert sorted(set(then[part]) - set(now[part])) == [], f"these {part} are gone"

    return compare
