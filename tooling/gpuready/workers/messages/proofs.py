"""Proving that torch, the stack, the user's guard and the other machines work."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.protocol import Worker


class KernelRequest(TypedDict):
    device: str


class Launched(TypedDict):
    """The first answer follows the import, and one more follows each device's kernels."""

    version: str
    devices: list[str]


class StackRequest(TypedDict):
    packages: list[str]
    device: str
    nf4: bool


class GuardRequest(TypedDict):
    guard: str
    path: list[str]
    texts: list[str]


class NodeReport(TypedDict):
    node: int
    host: str
    cause: str | None
    facts: dict[str, str | None]


class NodesRequest(TypedDict):
    report: NodeReport
    timeout: int


class AllReduce(TypedDict):
    backend: str
    ranks: int
    bytes: int
    seconds: float


class Meeting(TypedDict):
    """How far the nodes have got."""

    reports: list[NodeReport] | None
    all_reduce: AllReduce | None


NF4_STAGE = "a bitsandbytes NF4 layer"

KERNELS: Worker[KernelRequest, Launched] = Worker("launch_kernels")
STACK_TRIAL: Worker[StackRequest, bool] = Worker("try_stack")
GUARD: Worker[GuardRequest, bool] = Worker("guard")  # for each text, whether it is allowed
NODES: Worker[NodesRequest, Meeting] = Worker("nodes")
