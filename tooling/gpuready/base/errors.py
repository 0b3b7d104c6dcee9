"""The errors that a user can act on, and the exit codes of every command."""

from __future__ import annotations

import errno

EXIT_OK = 0
EXIT_BLOCKED = 1
EXIT_GPU = 2
EXIT_UNPROVEN = 3
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143

_OS_REMEDIES = {
    errno.ENOSPC: "free some space on that disk, then run the command again",
    errno.EDQUOT: "free some space within your quota, then run the command again",
    errno.EACCES: "correct its permissions, or work in a folder that you may write to",
    errno.EROFS: "work in a folder that you may write to",
    errno.ENOENT: "correct the path",
}


class UserError(Exception):
    """Shown as a message and a remedy, never as a traceback."""

    code: str | None = None  # the finding code of its cause, where that is known

    def __init__(
        self,
        message: str,
        fix: str | None = None,
        exit_code: int = EXIT_BLOCKED,
        *,
        code: str | None = None,
    ):
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.exit_code = exit_code
        self.code = code or self.code

    def __str__(self) -> str:
        return f"error: {self.message}" + (f"\nfix: {self.fix}" if self.fix else "")

    @classmethod
    def from_os_error(cls, error: OSError) -> UserError:
        place = f"{error.filename}: " if error.filename else ""
        return cls(f"{place}{error.strerror or error}", _OS_REMEDIES.get(error.errno or 0))
