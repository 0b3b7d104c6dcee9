import compileall
import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuready import cli
from gpuready.machine.target import read_setup_record
from gpuready.project import Project
from gpuready.workers import client
from standins import project as small
from standins.hub import Hub
from standins.index import Index
from standins.machine import Machine, compile_driver
from standins.prices import Catalog
from standins.warm_workers import WarmWorkers
from standins.wheels import Environment, on_python_3_11

REPOSITORY = Path(__file__).parent.parent
# xdist hands out whole files. With the short ones last, its workers finish together.
LONGEST_FIRST = (
    "regression/test_blind_spots", "training", "hardware", "test_chain", "test_installed",
    "engine", "regression", "repair", "trainers", "checks",
)  # fmt: skip

# The models are tiny, and threads that wait by spinning crawl when tests share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores SIGINT, which the tests of Ctrl-C send.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["GPUREADY_PRICES"] = "none"  # no test may ask the real catalog
# The real trainers would report their use, and axolotl waits for that as it exits.
os.environ |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile gpuready."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(REPOSITORY / "tooling", quiet=2)


@pytest.fixture(scope="session")
def share_builds(tmp_path_factory):
    """Gives a project the engines, and the other named caches, that other tests have made.

    The engines are kept between runs, and the rest for one run. gpuready locks each cache, so
    xdist's workers can share them.
    """
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run

    def share(root, *caches):
        state = Project(root).state()
        # make dislikes such a name.
        (state / "engine").symlink_to(Project(REPOSITORY).state("the tests' éngines"))
        for name in caches:
            (run / name).mkdir(exist_ok=True)
            (state / name).symlink_to(run / name)

    return share


@pytest.fixture(scope="session")
def torch_python():
    """An interpreter with torch and the training stack. The test process itself has neither."""
    record = read_setup_record(Project(REPOSITORY))
    if not (python := os.environ.get("GPUREADY_TEST_PYTHON") or record.get("python")):
        pytest.fail("no torch to test with: run `invoke setup`, or set GPUREADY_TEST_PYTHON")
    return Path(python)


@pytest.fixture(scope="session")
def warm_server(torch_python):
    server = WarmWorkers(torch_python)
    yield server
    server.close()


@pytest.fixture
def warm_workers(warm_server, torch_python, monkeypatch):
    """Workers that need torch then start in a moment."""
    cold = client.call
    warm_server.serve(monkeypatch)
    warm = client.call

    def call(python, *arguments, **options):
        return (cold if python == sys.executable else warm)(python, *arguments, **options)

    monkeypatch.setattr(client, "call", call)
    return torch_python


def pytest_collection_modifyitems(items):
    for item in items:
        if "torch_python" in item.fixturenames:
            item.add_marker("torch")
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=_rank)


def _rank(item):
    places = (n for n, name in enumerate(LONGEST_FIRST) if item.nodeid.startswith(f"tests/{name}"))
    return next(places, len(LONGEST_FIRST))


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def check(self, name):
        return next(check for check in self.json["checks"] if name in (check["id"], check["code"]))

    @property
    def raised(self):
        """The status of each problem, by its code."""
        problems = (c for c in self.json["checks"] if c["status"] not in ("pass", "skip"))
        return {check["code"] or check["detail"]: check["status"] for check in problems}


@pytest.fixture
def gpuready(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, from an empty folder unless a project is in use."""
    if Path.cwd().is_relative_to(REPOSITORY):
        monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        try:
            cli.main(["gpuready", *map(str, arguments)])
        except SystemExit as ending:
            return Result(ending.code or 0, *capfd.readouterr())
        return Result(0, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(tmp_path, driver_library, monkeypatch):
    return Machine(tmp_path / "machine", driver_library, monkeypatch)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an env")


@pytest.fixture
def small_project(tmp_path, monkeypatch):
    project = small.Project(tmp_path / "projé ct")
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture
def index(monkeypatch):
    """The only source that pip knows, and PyTorch's index too."""
    server = Index()
    monkeypatch.setattr("gpuready.repair.survey.Machine", on_python_3_11)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {
        "CONFIG_FILE": os.devnull,
        "INDEX_URL": f"{server.url}/default",
        "NO_CACHE_DIR": "1",
        "RETRIES": "0",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    monkeypatch.setenv("GPUREADY_TORCH_INDEX", f"{server.url}/whl")
    monkeypatch.setenv("GPUREADY_FLASH_ATTN_WHEELS", f"{server.url}/releases")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only Hub that this process and its children know, with an empty cache and no token."""
    from huggingface_hub import constants

    server = Hub(tmp_path / "hf-home")
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    # The client read its variables when it was imported.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_TOKEN_PATH": str(tmp_path / "hf-home/token"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.close()


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    """It stands in for SkyPilot's, with an empty cache."""
    server = Catalog()
    monkeypatch.setattr("gpuready.catalog.prices.CATALOG", server.url)
    monkeypatch.setattr("gpuready.base.system.cache_folder", lambda: tmp_path / "user's cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("GPUREADY_PRICES", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.close()
