"""Models from the Hub, against a loopback server and the real cache."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest


def check_model(project, name, *flags, **variables):
    project.set(model={"base_model": name})
    command = [sys.executable, "-m", "gpuready", "preflight", "--json", "--only", "model", *flags]
    env = {**os.environ, "HF_HOME": str(project.root / "hub"), **variables}
    return json.loads(subprocess.run(command, env=env, capture_output=True, text=True).stdout)


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "GatedRepo", "accept its licence"),
        (404, "RepoNotFound", "correct the name"),
        (403, "", "HF_ENDPOINT"),
    ],
)
def test_each_refusal_has_its_own_remedy(small_project, status, code, words):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        report = check_model(
            small_project, "a/b", HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}"
        )
        server.shutdown()
    assert report["cause"] == "model.unavailable"
    assert words in report["checks"][0]["fix"]


def test_a_real_model_is_judged_without_its_weights_and_then_offline(small_project):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for flags, variables in (((), {}), (["--quick"], {"HF_HUB_OFFLINE": "1"})):
        checks = check_model(small_project, name, *flags, **variables)["checks"]
        assert {check["status"] for check in checks} == {"pass"}
        assert "135M parameters, 257 MiB to download" in checks[0]["detail"]
    assert not list((small_project.root / "hub").rglob("*.safetensors"))
