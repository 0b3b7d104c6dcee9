"""The maintainers' sessions, beside the product's own regression sessions."""

from __future__ import annotations

import argparse
import os
import sys
import sysconfig
from pathlib import Path

import nox

from gpuready import sessions
from gpuready.base.errors import UserError

nox.options.default_venv_backend = "none"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

sessions.register()

PROJECT = nox.project.load_toml("pyproject.toml")
# tests/conftest.py puts the longest files first, and xdist must keep that order.
IN_PARALLEL = (
    "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder",
)  # fmt: skip
# The parts of `watch`, which refuses to start on Windows.
POSIX_ONLY = r"/(process_tree|watch|supervisor|roles|redirected)\.py$"


def run(session: nox.Session, module: str, *arguments: str) -> None:
    session.run(sys.executable, "-m", module, *arguments, env={"PYTHONPATH": None})


def install(session: nox.Session, group: str) -> None:
    """Beside nox, since a virtualenv for each session would install gpuready's packages again."""
    if Path(sessions.__file__).resolve().parents[2] != Path.cwd().resolve():
        session.error("this nox has another copy of gpuready: run `pip install --editable .`")
    run(session, "pip", "install", "--quiet", *nox.project.dependency_groups(PROJECT, group))


def pytest(session: nox.Session, marks: str) -> None:
    """Tests reach torch as the product does: in the one environment that `setup` keeps."""
    install(session, "test")
    if not os.environ.get("GPUREADY_TEST_PYTHON"):
        run(session, "gpuready", "setup")
    run(session, "pytest", *IN_PARALLEL, "-m", marks, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Lint all the code, tests included, and check its formatting and the source's imports."""
    install(session, "lint")
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    session.run(Path(sysconfig.get_path("scripts"), "lint-imports"), "--no-cache", "--no-logo")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source's types, strictly, as each system that laptops have would see it."""
    install(session, "types")
    for platform in ("linux", "darwin", "win32"):
        cache = ("--cache-dir", f".mypy_cache/{platform}")
        left_out = ("--exclude", POSIX_ONLY, "--follow-imports=silent") * (platform == "win32")
        run(session, "mypy", "--platform", platform, *cache, *left_out)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that take minutes in all."""
    pytest(session, "not slow")


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the long matrices, and the tests that need gigabytes."""
    pytest(session, "slow")


@nox.session(default=False)
def wheels(session: nox.Session) -> None:
    """Gather the wheels that a GPU machine with no network needs for `nox -s hardware`."""
    from gpuready.hardware.wheels import MOST_BYTES, gather

    parser = argparse.ArgumentParser("nox -s wheels --")
    parser.add_argument("--out", type=Path, default=Path("dist/wheels"))
    parser.add_argument(
        "--python-version", default="3.12", choices=[f"3.{n}" for n in range(10, 15)]
    )
    flags = parser.parse_args(session.posargs)
    try:
        size = gather(Path.cwd(), session.invoked_from / flags.out, flags.python_version)
    except UserError as error:
        session.error(f"{error.message}; {error.fix}")
    if size > MOST_BYTES:
        session.error(f"the wheels come to {size / 1e6:.1f} MB, over {MOST_BYTES / 1e6:.0f}")
    session.log(
        f"{size / 1e6:.1f} MB. Install them: pip install --no-index --no-deps {flags.out}/*"
    )


@nox.session(python=["3.10", "3.13"], venv_backend="virtualenv", default=False)
def pythons(session: nox.Session) -> None:
    """Run the tests that need no torch on the oldest Python that we support, and on a new one."""
    session.env["PYTHONPATH"] = None
    session.install(*nox.project.dependency_groups(PROJECT, "test"), "--editable", ".")
    session.run("pytest", *IN_PARALLEL, "-m", "not torch and not slow", *session.posargs)
