"""Two torchrun nodes on loopback, each with a folder of its own."""

import socket

import pytest

from gpuready.base.errors import UserError
from gpuready.facts import Facts, Options
from gpuready.plan.cluster import Cluster
from gpuready.project import Project
from gpuready.training.train import train
from gpuready.workers import client
from gpuready.workflow.start import judged_run
from standins.project import chat


@pytest.fixture
def nodes(tmp_path, torch_python, tuning_at, warm_server, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return [tuning_at(tmp_path / f"node-{rank}", torch_python, warm_server) for rank in range(2)]


def together(nodes, task, *flags, code=0):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    flags = ("--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port, *flags)
    processes = [
        node.start(task, "--node-rank", str(rank), *flags) for rank, node in enumerate(nodes)
    ]
    try:
        return [node.finish(process, code) for node, process in zip(nodes, processes, strict=True)]
    finally:
        for process in processes:
            process.terminate()


def test_two_nodes_pass_the_preflight_and_train_one_adapter(nodes):
    report, _ = together(nodes, "preflight")
    assert [(c["id"], c["status"]) for c in report["checks"][-2:]] == [
        ("run.nodes", "pass"),
        ("run.collective", "pass"),
    ]
    first, second = together(nodes, "train", "--max-steps", "6")
    assert (first["processes"], first["eval_loss_after"] < first["eval_loss_before"]) == (2, True)
    assert (
        len({(node.output / "adapter/adapter_model.safetensors").read_bytes() for node in nodes})
        == 1
    )
    assert first["eval_loss_after"] == second["eval_loss_after"]


def test_the_node_that_differs_is_named(nodes):
    nodes[1].set(lora={"r": 8})
    nodes[1].put(1, chat(999))
    for report in together(nodes, "preflight", code=1):
        details = [
            check["detail"] for check in report["checks"] if check["code"] == "run.nodes-differ"
        ]
        assert [detail.split(" (")[0] for detail in details] == ["node 1", "node 1"]
        assert ("lora.r: 8" in details[0], "in data" in details[1]) == (True, True)


def test_a_node_that_never_joins_is_a_message(nodes):
    (report,) = together(nodes[:1], "preflight", "--join-timeout", "3", code=1)
    assert (report["cause"], "within 3 s" in report["summary"]) == ("run.collective-failed", True)


def test_a_rank_that_stops_alone_exits_with_a_failure_so_that_torchrun_ends_the_rest(
    tuning, warm_workers, monkeypatch
):
    replies, call_ranks = [], client.call_ranks
    monkeypatch.setattr(
        client, "call_ranks", lambda *a, **k: replies.append(call_ranks(*a, **k)) or replies[-1]
    )
    weights = tuning.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x00\x00\xc0\x7f")
    cluster = Cluster(nodes=1, processes=2, join_timeout=60, options={})
    options = Options(python=str(tuning.python), device="cpu", cluster=cluster)
    with pytest.raises(UserError, match="is nan before any training"):
        train(judged_run(Facts(Project.find(tuning.recipe), options)))
    assert replies[0].finished.returncode == 1
