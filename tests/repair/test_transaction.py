"""The swap itself, killed or starved of disk before every single change that it makes."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from gpuready.base.errors import UserError
from gpuready.machine.interpreter import read_interpreter
from gpuready.repair.transaction import Transaction

OLD = {"a/__init__.py": "old", "a/gone/x.py": "x", "a/turns": "a file", "a-1.dist-info/RECORD": "1"}
NEW = {"a/__init__.py": "new", "a/came/y.py": "y", "a/turns/z.py": "z", "a-2.dist-info/RECORD": "2"}
OLD["../../../bin/tool"], NEW["../../../bin/tool"] = "old tool", "new tool"


class Killed(BaseException):
    pass


def write(folder, files):
    for name, text in files.items():
        path = Path(os.path.normpath(folder / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture
def transaction(environment):
    write(environment.site, OLD)
    return Transaction(read_interpreter(environment.python))


def repair(transaction):
    root = transaction.begin() / "staged"
    write(root / transaction.site.relative_to("/"), NEW)
    transaction.swap([transaction.site / name for name in OLD], root, "1", "2")
    transaction.commit()


def stopping_at(count, error, action):
    """Fail the count-th change to the disk. True if the action got that far."""
    calls = itertools.count()

    def guarded(real):
        def call(*args, **kwargs):
            if next(calls) == count:
                raise error
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", guarded(os.replace))
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(Path, name, guarded(getattr(Path, name)))
        try:
            action()
        except type(error):
            return True
    return next(calls) > count


@pytest.mark.parametrize("error", [Killed(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_it_always_ends_wholly_old_or_wholly_new(transaction, environment, error):
    old = environment.snapshot()
    repair(transaction)
    new = environment.snapshot()
    transaction.undo()
    assert old == environment.snapshot() != new
    endings = set()
    for count in itertools.count():
        stopped = stopping_at(count, error, lambda: repair(transaction))
        # Recovery is itself killed at every point, until it gets through.
        for again in itertools.count():
            if not stopping_at(again, Killed(), transaction.recover):
                break
        if isinstance(error, Killed):
            assert environment.snapshot() in (old, new)
        files = {name: data for name, data in environment.snapshot().items() if data}
        assert files in ({k: v for k, v in state.items() if v} for state in (old, new))
        endings.add(is_new := transaction.last_repair() is not None)
        if is_new:
            transaction.undo()
        assert environment.snapshot() == old
        if not stopped:
            break
    assert (endings, count > 20) == ({False, True}, True)


def test_an_undo_that_is_killed_is_finished_or_forgotten(transaction, environment):
    old = environment.snapshot()
    for count in itertools.count():
        repair(transaction)
        new = environment.snapshot()
        stopped = stopping_at(count, Killed(), transaction.undo)
        transaction.recover()
        assert environment.snapshot() == (new if transaction.last_repair() else old)
        if transaction.last_repair():
            transaction.undo()
        if not stopped:
            break


def test_bytecode_written_since_does_not_keep_a_package_alive(transaction, environment):
    repair(transaction)
    write(environment.site, {"a/came/__pycache__/y.cpython-399.pyc": ""})
    transaction.undo()
    assert not (environment.site / "a/came").exists()


def test_undo_refuses_to_mix_with_later_changes(transaction, environment):
    repair(transaction)
    shutil.move(environment.site / "a-2.dist-info", environment.site / "a-3.dist-info")
    with pytest.raises(UserError, match="a-2 has changed"):
        transaction.undo()


def test_a_journal_of_version_1_opens_and_a_later_one_is_refused(transaction, environment):
    journal = {
        "version": 1,
        "torch_before": "1",
        "torch_after": "2",
        "old": ["b.py"],
        "new": ["c.py"],
    }
    write(environment.site, {"c.py": "new"})
    write(
        transaction.folder / "current",
        {
            "journal.json": json.dumps(journal | {"version": 2}),
            "phase": "installing",
            "old/0": "old",
        },
    )
    with pytest.raises(UserError, match="newer gpuready"):
        transaction.recover()
    write(transaction.folder / "current", {"journal.json": json.dumps(journal)})
    assert transaction.recover()
    assert {path.name: path.read_text() for path in environment.site.glob("*.py")} == {
        "b.py": "old"
    }


def test_every_repair_can_be_undone_back_to_the_first_state(transaction, environment):
    states = []
    for text in ("first", "second", "third"):
        write(environment.site, {"a/__init__.py": text})
        states.append(environment.snapshot())
        repair(transaction)
    for state in reversed(states):
        transaction.undo()
        assert environment.snapshot() == state
