"""Launchers start one process, which is told the run's real world size."""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any, NoReturn

from gpuready.workers.messages.observer import world_variables
from gpuready.workers.observer.record import wrap

_VARIABLE = "GPUREADY_LAUNCHED"  # holds what the launcher was told
_SHARDING = ("fsdp_", "zero", "offload_", "deepspeed_config_file")


def launched() -> dict[str, Any]:
    told: dict[str, Any] = json.loads(os.environ.get(_VARIABLE, "{}"))
    return told


def _tell(**told: Any) -> None:
    os.environ[_VARIABLE] = json.dumps(launched() | told, default=str)


def precision() -> dict[str, bool]:
    """As the launcher asks for it, in the names of the arguments."""
    kind = launched().get("precision")
    return {kind: True, "has_scaler": kind == "fp16"} if kind in ("bf16", "fp16") else {}


def start(told: Any, processes: int, nodes: int = 1, *, is_distributed: bool = True) -> NoReturn:
    """In this process, which has already imported much of what the script will."""
    _tell(processes=processes, nodes=nodes)
    if is_distributed:
        os.environ.update(world_variables(processes, processes * nodes))
    rank = [] if getattr(told, "use_env", True) else ["--local_rank=0"]
    sys.argv = [script := told.training_script, *rank, *told.training_script_args]
    if told.no_python:
        os.execvp(script, sys.argv)
    sys.path[0] = os.getcwd() if told.module else os.path.dirname(os.path.abspath(script))
    if told.module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    sys.exit()


def patch_torchrun(module: Any) -> None:
    @wrap(module, "run")
    def _(_: Any, arguments: Any) -> None:
        processes = module.determine_local_world_size(arguments.nproc_per_node)
        start(arguments, processes, module.parse_min_max_nnodes(arguments.nnodes)[1])


def patch_accelerate(module: Any) -> None:
    def alone(_: Any, arguments: Any) -> None:
        _tell(precision=arguments.mixed_precision)
        start(arguments, 1, is_distributed=False)

    def launch(_: Any, arguments: Any) -> None:
        options = {name: v for name, v in vars(arguments).items() if name.startswith(_SHARDING)}
        library = "deepspeed" if arguments.use_deepspeed else "fsdp" if arguments.use_fsdp else None
        _tell(library=library, options=options, precision=arguments.mixed_precision)
        nodes = int(arguments.num_machines or 1)
        start(arguments, max(int(arguments.num_processes or 1) // nodes, 1), nodes)

    wrap(module, "simple_launcher")(alone)
    for name in ("multi_gpu_launcher", "deepspeed_launcher"):
        wrap(module, name)(launch)
