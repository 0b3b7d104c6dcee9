"""The flags that `preflight` and `train` pass on to torchrun."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpuready.base.errors import UserError
from gpuready.tasks.common import whole_number

if TYPE_CHECKING:
    from gpuready.plan.cluster import Cluster

_PASSED_ON = {
    "node_rank": "torchrun: this machine's number, from 0.",
    "master_addr": "torchrun: the address of node 0.",
    "master_port": "torchrun: a free port on node 0 (default 29500).",
    "rdzv_backend": "torchrun: static (default) or c10d.",
    "rdzv_endpoint": "torchrun: HOST:PORT of the rendezvous.",
    "rdzv_id": "torchrun: a name that the nodes of one run share.",
}
HELP: dict[str, Any] = {
    "nproc_per_node": "torchrun: how many GPUs, or CPU processes, on this machine.",
    "nnodes": "torchrun: how many machines.",
    **_PASSED_ON,
    "join_timeout": "Seconds to wait for the other machines (default 300).",
}


def read_cluster(flags: Mapping[str, str | None]) -> Cluster | None:
    if not (given := {name: value for name, value in flags.items() if value}):
        return None
    from gpuready.plan.cluster import Cluster

    nodes = whole_number("nnodes", given.get("nnodes", "1"))
    if (rank := whole_number("node-rank", given.get("node_rank", "0"), minimum=0)) >= nodes:
        raise UserError(
            f"--node-rank {rank} is not below --nnodes {nodes}", "count the nodes from 0"
        )
    return Cluster(
        nodes=nodes,
        processes=whole_number("nproc-per-node", given.get("nproc_per_node", "1")),
        join_timeout=whole_number("join-timeout", given.get("join_timeout", "300")),
        options={name.replace("_", "-"): given[name] for name in _PASSED_ON if name in given},
    )
