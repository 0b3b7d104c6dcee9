"""The maintainers' sessions, beside the product's own regression sessions."""

from __future__ import annotations

import os
import sys

import nox

from gpuready import sessions

nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"
nox.options.error_on_external_run = True
nox.options.error_on_missing_interpreters = True

sessions.register()

PROJECT = nox.project.load_toml("pyproject.toml")
# Sorted by their number of tests, the files with one long test would come last, and run alone.
IN_PARALLEL = (
    "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder",
)  # fmt: skip


def install(session: nox.Session, group: str, *, package: bool = True) -> None:
    session.env["PYTHONPATH"] = None
    session.install(
        *nox.project.dependency_groups(PROJECT, group), *(["-e", "."] if package else [])
    )


def pytest(session: nox.Session, *arguments: str) -> None:
    """Tests reach torch as the product does: in the one environment that `setup` keeps."""
    install(session, "test")
    if "GPUREADY_TEST_PYTHON" not in os.environ:
        session.run(sys.executable, "-m", "gpuready", "setup", external=True)
    session.run("pytest", *arguments, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Lint and check the formatting of all the code, tests included."""
    install(session, "lint", package=False)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source's types, strictly, as each system that laptops have would see it."""
    install(session, "types")
    for platform in ("linux", "darwin", "win32"):
        session.run("mypy", "--platform", platform, "--cache-dir", f".mypy_cache/{platform}")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that take minutes in all."""
    pytest(session, *IN_PARALLEL)


@nox.session
def installed(session: nox.Session) -> None:
    """Install from a wheel and from a git URL, and use gpuready in another project."""
    pytest(session, "--numprocesses=2", "-m", "installed")


@nox.session(python=["3.10", "3.13"], default=False)
def pythons(session: nox.Session) -> None:
    """Run the tests that need no torch on the oldest Python that we support, and on a new one."""
    install(session, "test")
    session.run(
        "pytest", *IN_PARALLEL, "-m", "not torch and not slow and not installed", *session.posargs
    )


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the tests that need gigabytes or many minutes."""
    pytest(session, "-m", "slow")
