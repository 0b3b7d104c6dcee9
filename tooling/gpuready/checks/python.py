"""Is there an interpreter to train with?"""

from __future__ import annotations

from gpuready.base.errors import UserError
from gpuready.checks.framework import check
from gpuready.findings import Finding, failed, passed
from gpuready.machine.gpu import dotted
from gpuready.machine.interpreter import PythonTooOld
from gpuready.machine.target import Target


@check("python.version", title="There is a Python to train with")
def version(target_or_error: Target | UserError) -> Finding:
    target = target_or_error
    if isinstance(target, UserError):
        code = "python.too-old" if isinstance(target, PythonTooOld) else "python.not-found"
        return failed(code, target.message, target.fix)
    number = dotted(target.interpreter.version)
    return passed(
        f"Python {number} ({target.interpreter.kind})", gist=f"{number} at {target.which}"
    )
