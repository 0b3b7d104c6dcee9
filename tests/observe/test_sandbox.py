"""A contained command changes none of the user's files, and sends nothing."""

import http.server
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from gpuready.machine.interpreter import read_interpreter
from gpuready.observe import hub as local_hub
from gpuready.observe import shadow
from gpuready.observe.sandbox import can_confine, sandbox
from gpuready.workers import confine

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the commands need a shell")
ABI = confine.landlock_abi()
TOKEN = "hf_" + "aB3" * 11
LARGE = b"x" * (shadow.SMALL_FILE + 1)


@pytest.fixture(scope="module")
def python():
    return read_interpreter(sys.executable)


@pytest.fixture
def folder(tmp_path, hub, monkeypatch):
    home = tmp_path / "home"
    files = {
        "my projé/notes.txt": b"notes",
        "my projé/large.bin": LARGE,
        "my projé/large.py": b"#" + LARGE + b"\nimport os; print(os.path.realpath(__file__))",
        "my projé/output/checkpoint-1/state.json": b"{}",
        "my projé/.venv/pyvenv.cfg": b"",
        "data/train.jsonl": b"rows",
        "runs/first/log": b"old",
        ".netrc": b"secret",
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(content)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    return home / "my projé"


@pytest.fixture(params=[True, False], ids=["as this kernel is", "without Landlock"])
def any_kernel(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(confine, "landlock_abi", lambda: 0)


def state(top):
    stats = {path: path.lstat() for path in (top, *top.rglob("*"))}
    return {path: (s.st_size, s.st_mode, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}


def shell(box, script, timeout=30, **env):
    return box.run(["sh", "-c", script], env=env, timeout=timeout)


def script(box, code, **env):
    return box.run(["python", "-c", code], env=env, timeout=60)


def with_hub(box, code, **env):
    return script(box, f"from huggingface_hub import *\n{code}", **env)


def test_writes_stay_in_the_shadow_and_are_reported(folder, python, any_kernel):
    before = state(folder.parent)
    with sandbox(folder, python) as box:
        done = shell(
            box,
            "set -e; echo more >> notes.txt; rm large.bin; mv output kept; mkdir new;"
            " cp notes.txt new/a; cp notes.txt new/b; echo x > ../beside; chmod 0 kept",
        )
        assert done.ok, done.stderr
        (box.shadow / "kept").chmod(0o500)
        assert box.writes() == [
            f"created {folder.parent}/beside",
            "created kept/checkpoint-1/state.json",
            "deleted large.bin",
            "created new/ (2 files)",
            "changed notes.txt",
            "deleted output/checkpoint-1/state.json",
        ]
    assert not box.scratch.exists()
    assert state(folder.parent) == before


@pytest.mark.skipif(not ABI, reason="needs Landlock")
@pytest.mark.parametrize("abi", sorted({1, min(ABI, 3), ABI}))
def test_the_kernel_refuses_writes_elsewhere(folder, python, monkeypatch, abi):
    monkeypatch.setattr(confine, "landlock_abi", lambda: abi)
    before = state(folder.parent)
    attempts = [
        "echo x >> large.bin",
        "echo x > large.bin",
        "touch .venv/new",
        "echo x > ../data/train.jsonl",
        'echo x > "$REAL/new"',
        'cp notes.txt "$REAL/notes.txt"',
        'mv "$REAL/output" "$REAL/moved"',
        'rm -r "$REAL/output"',
        """python -c 'import sqlite3, sys; sqlite3.connect(sys.argv[1])' "$REAL/native.db" """,
    ]
    if abi >= 3:
        attempts.append("""python -c 'import os; os.truncate("large.bin", 0)'""")
    with sandbox(folder, python) as box:
        assert [line for line in attempts if shell(box, line, REAL=str(folder)).ok] == []
        assert shell(box, "echo x > /dev/null && mktemp && mkdir ~/.config").ok
    assert state(folder.parent) == before


def test_no_confinement_is_claimed_without_landlock(monkeypatch):
    monkeypatch.setattr(confine, "landlock_abi", lambda: 0)
    assert not can_confine()


def test_paths_that_leave_the_folder_still_read(folder, python):
    with sandbox(folder, python) as box:
        done = shell(box, "cat ../data/train.jsonl ~/data/train.jsonl ../../home/data/* ~/.netrc")
        assert done.stdout == "rows" * 3
        assert shell(box, "python large.py").stdout.strip() == str(box.shadow / "large.py")


def test_hidden_paths_are_absent_and_can_be_written(folder, python, any_kernel):
    (folder / "linked").symlink_to(folder.parent / "runs")
    (folder / "latest").symlink_to("output")
    before = state(folder.parent)
    with sandbox(folder, python, hidden=[Path("output"), Path("linked/first")]) as box:
        paths = "latest output linked/first ../runs/first"
        done = shell(box, f"set -e; for p in {paths}; do mkdir $p; echo new > $p/log; done")
        assert done.ok, done.stderr
    assert state(folder.parent) == before


def test_the_users_own_links_do_not_lead_out(folder, python, any_kernel):
    (folder / "absolute").symlink_to(folder / "notes.txt")
    (folder / "outside").symlink_to("../data")
    (folder.parent / "data/circle").symlink_to(".")
    before = state(folder.parent)
    with sandbox(folder, python) as box:
        assert shell(box, "printf a > absolute && printf b >> outside/circle/train.jsonl").ok
        assert shell(box, "cat notes.txt outside/train.jsonl").stdout == "arowsb"
    assert state(folder.parent) == before


def test_large_folders_and_environments_are_linked_whole(folder, python, monkeypatch):
    monkeypatch.setattr(shadow, "MOST_IN_FOLDER", 3)
    (folder / "images").mkdir()
    for number in range(4):
        (folder / f"images/{number}.png").touch()
    with sandbox(folder, python) as box:
        linked = {path.name for path in box.shadow.iterdir() if path.is_symlink()}
    assert linked == {"images", ".venv", "large.bin"}


def test_the_environment_has_no_credential_and_no_real_cache(folder, python, monkeypatch):
    secrets = {"HF_TOKEN": TOKEN, "WANDB_API_KEY": "0a1b" * 10, "DB": "pg://me:s3cr3t99@db/x"}
    caches = ("TRITON_CACHE_DIR", "TORCH_HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR")
    for name, value in (secrets | dict.fromkeys(caches, str(folder / "cache"))).items():
        monkeypatch.setenv(name, value)
    with sandbox(folder, python) as box:
        code = "import json, os; print(json.dumps(dict(os.environ)))"
        seen = json.loads(script(box, code, DO_NOT_TRACK="mine").stdout)
    assert [name for name, value in secrets.items() if seen[name] == value] == []
    assert [name for name, value in seen.items() if value.startswith(str(folder.parent))] in (
        [],
        ["PYTHONUSERBASE"],
    )
    assert seen["WANDB_MODE"] == "disabled"
    assert seen["DO_NOT_TRACK"] == "mine"


def test_the_ending_is_the_commands_own(folder, python):
    with sandbox(folder, python) as box:
        assert box.run(["cat"], env={}, timeout=30, stdin="typed").stdout == "typed"
        assert shell(box, "exit 7").returncode == 7
        assert shell(box, "kill -9 $$").returncode == -9
        assert "cannot run absent" in box.run(["absent"], env={}, timeout=30).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands us the orphans")
@pytest.mark.parametrize("ending", ["exit", "timeout", "interrupt"])
def test_no_process_outlives_the_command(folder, python, ending):
    start = "(setsid sh -c 'trap \"\" TERM; echo $$ > p; mv p pid; exec sleep 60' &)"
    start += "; until [ -e pid ]; do sleep 0.01; done"

    def interrupt():
        while not (box.shadow / "pid").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    with sandbox(folder, python) as box:
        if ending == "exit":
            assert shell(box, start).ok
        elif ending == "timeout":
            assert shell(box, f"{start}; sleep 60", timeout=1.5).timed_out
        else:
            threading.Thread(target=interrupt, daemon=True).start()
            with pytest.raises(KeyboardInterrupt):
                shell(box, f"{start}; sleep 60")
        pid = int((box.shadow / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.mark.skipif(ABI < 4, reason="needs Landlock's rules for TCP")
def test_the_kernel_refuses_a_connection(folder, python, listener):
    with sandbox(folder, python) as box:
        done = script(box, f"import socket; socket.create_connection({listener.getsockname()})")
    assert "PermissionError" in done.stderr


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_to_another_host_is_refused_and_named(
    folder, python, listener, any_kernel, scheme
):
    url = f"{scheme}://localhost:{listener.getsockname()[1]}/log"
    with sandbox(folder, python) as box:
        done = script(box, f"import urllib.request as r; r.urlopen({url!r}, b'loss', 5)")
    assert "403" in done.tail()
    assert box.sends == ["connect to localhost"]
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_push_is_answered_here(folder, python, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    code = """
name = create_repo("tuned", exist_ok=True).repo_id
upload_folder(repo_id=name, folder_path=".", delete_patterns="*.old")
ModelCard("---\\nlicense: mit\\n---").push_to_hub(name)
create_tag(name, tag="v1")
print(whoami()["name"], repo_exists(name), HfFileSystem().glob(f"{name}/data/*"))
"""
    with sandbox(folder, python) as box:
        done = with_hub(box, code)
    assert done.stdout == "user True []\n", done.stderr
    assert box.sends == [
        "create user/tuned",
        "push to user/tuned",
        "POST /api/models/user/tuned/tag/main on the Hub",
    ]
    assert {method for method, _ in hub.requests} == {"GET"}


def test_a_push_fails_where_the_real_one_would(folder, python, monkeypatch):
    with sandbox(folder, python) as box:
        assert "401" in with_hub(box, "create_repo('me/tuned')").stderr
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with sandbox(folder, python) as box:
        code = "upload_file(path_or_fileobj=b'x', path_in_repo='x', repo_id='me/never-made')"
        assert "RepositoryNotFoundError" in with_hub(box, code).stderr
    assert box.sends == []


def test_reads_pass_but_not_weights_or_too_much(folder, python, hub, monkeypatch):
    monkeypatch.setattr(local_hub, "MOST_DOWNLOAD", 100)
    hub.add_model("org/model", {"config.json": "{}", "model.safetensors": "weights"})
    hub.add_dataset("org/rows", {"a.txt": "a" * 60, "b.txt": "b" * 60})
    code = """
for kind, name, file in [("model", "model", "config.json"), ("model", "model", "model.safetensors"),
                         ("dataset", "rows", "a.txt"), ("dataset", "rows", "b.txt")]:
    try: print(len(open(hf_hub_download(f"org/{name}", file, repo_type=kind)).read()))
    except Exception as error: print(error.response.status_code)
"""
    with sandbox(folder, python) as box:
        assert with_hub(box, code).stdout.split() == ["2", "403", "60", "403"]
    assert box.refused == [
        "a rehearsal downloads no weights, such as org/model/model.safetensors",
        "a rehearsal downloads at most 1 GiB, and org/rows/b.txt is past that",
    ]
    assert not [path for method, path in hub.requests if method == "GET" and "safet" in path]
    assert not hub.cache.exists()


@pytest.mark.parametrize("network", ["online", "offline", "unreachable"])
def test_the_users_cache_is_used_and_unchanged(folder, python, hub, monkeypatch, network):
    from huggingface_hub import snapshot_download

    monkeypatch.setattr(confine, "landlock_abi", lambda: 0)
    hub.add_model("org/model", {"config.json": "{}", "model.safetensors": LARGE})
    snapshot_download("org/model", endpoint=hub.url)
    hub.requests.clear()
    if network == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    elif network == "unreachable":
        hub.close()
    before = state(hub.cache)
    code = "print(len(open(hf_hub_download('org/model', 'model.safetensors')).read()))"
    with sandbox(folder, python) as box:
        assert with_hub(box, code).stdout == f"{len(LARGE)}\n"
    assert not [path for method, path in hub.requests if method == "GET" and "resolve" in path]
    assert state(hub.cache) == before


def test_redirects_are_followed_and_only_the_hub_gets_the_token(folder, python, hub, monkeypatch):
    tokens = {}
    monkeypatch.setenv("no_proxy", "*")

    class Redirecting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_storage = self.path == "/storage"
            if is_storage or "/resolve/" in self.path:
                tokens["storage" if is_storage else "hub"] = self.headers["Authorization"]
            self.send_response(200 if is_storage else 302)
            linked = {"X-Repo-Commit": "a" * 40, "X-Linked-Etag": '"b"', "X-Linked-Size": 4}
            linked["Location"] = f"http://localhost:{self.server.server_port}/storage"
            for name, value in ({"Content-Length": 4} if is_storage else linked).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"rows" if is_storage else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Redirecting) as real:
        threading.Thread(target=real.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{real.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        with sandbox(folder, python) as box:
            done = with_hub(box, "print(open(hf_hub_download('org/model', 'vocab.txt')).read())")
        real.shutdown()
    assert done.stdout == "rows\n", done.stderr
    assert tokens == {"hub": f"Bearer {TOKEN}", "storage": None}


def test_a_deletion_is_listed_however_much_else_changes(folder, python):
    with sandbox(folder, python) as box:
        shell(box, "for n in $(seq 30); do touch a$n; done; rm notes.txt")
        writes = box.writes()
    assert writes[0] == "deleted notes.txt"
    assert writes[-1] == "and 11 more"
