"""Find out whether a fine-tuning run will work before paying for the GPU.

import gpuready
gpuready.preflight().exit_unless_ready()
"""

from typing import TYPE_CHECKING

from gpuready.base.version import __version__ as __version__

if TYPE_CHECKING:
    from gpuready.api import (
        Facts,
        Finding,
        Place,
        Report,
        RunPlan,
        UserError,
        check,
        failed,
        passed,
        preflight,
        skipped,
        warned,
    )

__all__ = [
    "Facts", "Finding", "Place", "Report", "RunPlan", "UserError", "check", "failed", "passed",
    "preflight", "skipped", "warned",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imported on first use, since every command and worker passes through this file."""
        if name not in __all__:
            raise AttributeError(f"module 'gpuready' has no attribute {name!r}")
        from gpuready import api

        return getattr(api, name)
