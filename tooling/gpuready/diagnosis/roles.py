"""What a run's processes are for, judged by their command lines."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

import psutil

from gpuready.base.process_tree import Member, walk


def _programs(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(patterns)})(?: |$)")


# These never end by themselves, and neither they nor their children train.
_SERVICES = _programs(
    r"tensorboard(?:\.main)?|mlflow (?:ui|server)|aim up|swanlab watch|http\.server",
    r"wandb-core|wandb-service\S*|wandb service|gpu_stats",
    r"vllm serve|trl vllm-serve|vllm\.entrypoints\.\S+server|sglang\.launch_server",
    r"ssh-agent|gpg-agent|dirmngr|dbus-daemon|git-credential-cache--daemon|ngrok|cloudflared",
    r"git credential-cache--daemon|ssh: \S+ \[mux\]|nv-hostengine|nvidia-cuda-mps-\w+",
    r"tail(?!.* --pid)(?: \S+)*? (?:-\w*[fF]\w*|--follow\S*)|sleep inf(?:inity)?",
    r"nvidia-smi(?!.* -c)(?: \S+)*? (?:-l\w*|--loop\S*|[dp]mon)|watch .*nvidia-smi",
    r"nvtop|nvitop(?!.* (?:-1|--once))|gpustat.* (?:-i|--watch)|htop",
)
_MULTIPLEXERS = _programs(r"tmux:?|SCREEN|screen")
# These train nothing themselves, but their children may.
_HOSTS = _programs(r"jupyter-(?:lab|notebook|server)|sshd:?|raylet|gcs_server|ray::IDLE")
_FILTERS = _programs(r"tee|grep(?!.* -(?:\w*[qm]|-quiet|-max))")  # `grep -q` waits for a line
_POLLING = _programs(r"nvidia-smi|gpustat|sleep")
# A run that waits for these may be queued, or working where we cannot see it.
_WAITING = _programs(r"sleep \d\S*|ssh|srun|sbatch|salloc|docker|podman|kubectl|ray job|sky")
_SHELL = re.compile(r"(?:.*/|-)?(?:ba|da|z|k|fi|a)?sh")
_LAUNCHERS = _programs(
    r"torchrun|torch\.distributed\.(?:run|launch)|accelerate launch|accelerate-launch",
    r"accelerate\.commands\.launch|mpirun|mpiexec|gpuready",
)


def workers(members: Iterable[Member]) -> list[Member]:
    """Those that may be training, or may be about to. Any that we do not know may."""
    return [worker for member in members for worker in _workers(member, orphan=True)]


def _workers(member: Member, *, orphan: bool) -> list[Member]:
    command = member.command
    # A `sleep` matters only to the script that waits for it.
    is_service = _SERVICES.match(command) and not {"--help", "--version"} & {*member.words}
    if is_service or (orphan and command.startswith("sleep ")):
        return []
    below = [worker for child in member.children for worker in _workers(child, orphan=False)]
    if any(kind.match(command) for kind in (_MULTIPLEXERS, _HOSTS)):
        return below
    return [] if not below and _only_waits(member) else [member, *below]


def _only_waits(member: Member) -> bool:
    """A filter in a pipe, or a shell that is at its prompt or has only services under it."""
    with contextlib.suppress(psutil.Error):
        if member.process.status() != psutil.STATUS_SLEEPING:
            return False
        if _is_shell(member):
            no_script = all(word.startswith("-") for word in member.words[1:])
            has_job_control = member.group == member.process.pid
            return bool(member.children or (no_script and has_job_control))
        return bool(_FILTERS.match(member.command))
    return False


def _is_shell(member: Member) -> bool:
    return bool(member.words and _SHELL.fullmatch(member.words[0]))


def may_only_poll(member: Member) -> bool:
    """As the parts of `while sleep 1; do nvidia-smi; done` do, with CPU time that is no work."""
    return _is_shell(member) or bool(_POLLING.match(member.command))


def waits_on_purpose(member: Member) -> bool:
    return bool(_WAITING.match(member.command))


def all_but_terminals(members: Iterable[Member]) -> Iterator[Member]:
    """To end tmux or screen would hang up on a trainer as it saves, and on others' windows."""
    return (member for member in walk(members) if not _MULTIPLEXERS.match(member.command))


def to_be_told(members: Iterable[Member]) -> Iterator[Member]:
    """A launcher tells its own ranks to stop, and a second signal could break into their saving."""
    for member in members:
        if not _MULTIPLEXERS.match(member.command):
            yield member
        is_launcher = _LAUNCHERS.match(member.command)
        # On one GPU, accelerate passes nothing on, and leaves the script in its own group.
        yield from to_be_told(
            c for c in member.children if not is_launcher or c.group == member.group
        )
