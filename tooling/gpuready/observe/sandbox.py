"""Running a user's command so that it changes none of their files and sends nothing.

Everywhere, the command starts in a shadow of the working folder, with a home and caches of its
own, no credentials and no trackers. Its Hub and its HTTP proxy are our `LocalHub`.

With Landlock (Linux 5.13), the kernel also refuses to write, create, rename or delete a file
outside the scratch folder, /dev (with /dev/shm) and /proc. From Linux 6.2 it refuses `truncate`
there too; from 6.7, a TCP connection to any port but ours; and from 6.12, a signal to a process
that the command did not start. Before 5.19 it cannot allow a rename from one folder to another,
even in the shadow. Without Landlock, a write to an absolute path or through a link (a large file,
a folder past the shadow's limits, a folder outside the working one) reaches the real file, and a
program that ignores the proxy reaches the network.

Never stopped: reading any file, a stored credential included; changing a file's mode, owner,
times or attributes; UDP, and so DNS; Unix sockets; listening; and our port's number on another
host. This guards against accidents. It is no defence against a hostile script.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpuready.base import process
from gpuready.base.redaction import redact_all
from gpuready.base.secret_patterns import HIDDEN
from gpuready.base.system import is_windows
from gpuready.machine.interpreter import Interpreter
from gpuready.model.hub import cache_folder
from gpuready.observe import shadow
from gpuready.observe.hub import LocalHub
from gpuready.workers import client, confine

_SILENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled", "COMET_MODE": "DISABLED", "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1", "NEPTUNE_MODE": "debug", "MPLBACKEND": "Agg",
    "PYTHONDONTWRITEBYTECODE": "1", "GIT_OPTIONAL_LOCKS": "0",  # both would write through a link
}  # fmt: skip
# Trackers, other hubs, launchers and agents; and folders, which then fall under HOME.
_REMOVED = re.compile(
    r"(MLFLOW|COMET|SWANLAB|TRACKIO|CLEARML|NEPTUNE|MODELSCOPE|XDG|ACCELERATE)_.*"
    r"|WANDB_(.*DIR|SERVICE)|(HF|HUGGINGFACE|TRANSFORMERS|PYTORCH)_(.*_)?(CACHE|PATH)"
    r"|(TORCH|TRITON|SENTENCE_TRANSFORMERS)_HOME|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR|NETRC"
    r"|USE_(RAY|MODELSCOPE_HUB|OPENMIND_HUB)|FORCE_TORCHRUN|SSH_AUTH_SOCK|TMUX"
)
_CACHE = re.compile(r".*CACHE_?(DIR|PATH|ROOT)?")
# What `datasets` made of local files. It is keyed on their paths, which differ in the shadow.
_NOT_FROM_HUB = ("json", "csv", "parquet", "arrow", "text", "generator", "downloads")


def can_confine() -> bool:
    """Whether the kernel can refuse writes."""
    return confine.landlock_abi() > 0


@contextmanager
def sandbox(
    folder: Path, python: Interpreter, *, hidden: Collection[Path] = ()
) -> Iterator[Sandbox]:
    """A `hidden` path, in `folder` or not, is absent from the shadow and can be written there.

    `folder` itself and the folders above it cannot be hidden: name the entries in them instead.
    """
    with ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="gpuready-")).resolve()
        stack.callback(shadow.remove, scratch)
        hub = stack.enter_context(LocalHub())
        stack.callback(hub.shutdown)
        yield Sandbox(scratch, folder.resolve(), python, hidden, hub)


class Sandbox:
    def __init__(
        self,
        scratch: Path,
        folder: Path,
        python: Interpreter,
        hidden: Collection[Path],
        hub: LocalHub,
    ) -> None:
        from huggingface_hub import constants

        self.root, self._home, self._tmp = scratch / "root", scratch / "home", scratch / "tmp"
        self._python, self._hub = python, hub
        self._before: shadow.Listing | None = None
        self.scratch, self.shadow = scratch, shadow.under(self.root, folder)
        self.sends = hub.sends
        self.refused = hub.refused  # what it asked for in vain, which may be why it failed
        self.programs = scratch / "bin"  # first on PATH
        self._tmp.mkdir()
        shadow.shadow_folder(folder, self.root, hidden, home := Path.home().resolve())
        caches = self._home / ".cache/huggingface"
        shadow.shadow_cache(cache_folder(), caches / "hub", [".locks"])
        datasets = os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets")
        shadow.shadow_cache(Path(datasets).expanduser(), caches / "datasets", _NOT_FROM_HUB)
        # ~/data still reads. Settings and credentials, whose names begin with a dot, stay behind.
        for entry in shadow.under(self.root, home).glob("[!.]*"):
            shadow.link(entry, self._home / entry.name)

    def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str | None],
        timeout: float,
        stdin: str = "",
    ) -> process.Finished:
        """On Linux, no process that it started outlives it. Elsewhere, a daemon can."""
        if self._before is None:
            self._before = shadow.listing(self.root)
        variables = {**self._variables(), **env}
        if is_windows():
            words = [shutil.which(command[0], path=variables["PATH"]) or command[0], *command[1:]]
        else:
            limits = (confine.landlock_abi(), self.scratch, self._hub.server_port)
            words = [sys.executable, "-I", "-S", confine.__file__, *map(str, limits), *command]
        return process.run(words, env=variables, cwd=self.shadow, stdin=stdin, timeout=timeout)

    def writes(self) -> list[str]:
        """What changed in the shadow since the first command started."""
        after = shadow.listing(self.root)
        return shadow.changes(
            after if self._before is None else self._before, after, self.root, self.shadow
        )

    def _variables(self) -> dict[str, str | None]:
        python, hub, own = self._python, self._hub, dict(os.environ)
        proxies = ("http_proxy", "https_proxy", "all_proxy")
        return {
            **{
                name: str(self._home / ".cache" / name)
                for name, value in own.items()
                if _CACHE.fullmatch(name) and os.path.isabs(value)
            },
            **dict.fromkeys(filter(_REMOVED.fullmatch, own)),
            # A credential is replaced, since a script may fail if its variable is unset.
            **{
                name: hub.placeholder if value == HIDDEN else value
                for name, value in redact_all(own).items()
                if name in own and value != own[name]
            },
            **client.ALONE,
            **_SILENT,
            **dict.fromkeys(("HOME", "USERPROFILE"), str(self._home)),
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._tmp)),
            **dict.fromkeys((*proxies, *map(str.upper, proxies), "HF_ENDPOINT"), hub.url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
            "HF_HOME": str(self._home / ".cache/huggingface"),
            "HF_TOKEN": hub.placeholder if hub.token else None,
            "PWD": str(self.shadow),
            "PYTHONPATH": own.get("PYTHONPATH"),
            # HOME would have moved it.
            "PYTHONUSERBASE": str(python.user_site.parents[1 if is_windows() else 2]),
            "PATH": os.pathsep.join(
                [str(self.programs), str(python.executable.parent), *os.get_exec_path()]
            ),
        }
