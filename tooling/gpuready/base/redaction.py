"""Taking credentials and home folders out of text that is meant to be posted.

The text may be a log with megabytes on one line, so no pattern here may fail after an unbounded
scan that it could begin again at the next character.
"""

from __future__ import annotations

import base64
import os
import re
from pathlib import Path

_HIDDEN = "REDACTED"
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASS(WOR|W)D|API_?KEY|_KEY\b|CREDENTIAL|_PASS\b", re.I)
_SHORTEST_SECRET = 8  # shorter values, such as `false`, would be found everywhere

_VALUE = r"""(?:"[^"\n]{1,999}"|'[^'\n]{1,999}'|[^\s&]+)"""
# In this field most things called a token, such as `eos_token`, are no secret.
_NOT_SPECIAL = "".join(f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk", "sep", "cls"))
_ALWAYS_SECRET = (
    r"pass(?:wor|w)d|secret|credentials?|(?:api|access|secret|private)[_-]?key"
    r"""|(?:access|auth|api|hf|hub|refresh|session|private)[_-]?token|(?<=["'])token"""
)
_AFTER_A_LABEL = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""(\b(?:authorization|cookie)["']?\s{0,3}[:=]\s{0,3}["']?)[^\n"']+""",
        r"(\bbearer\s{1,3})(?!tokens?\b|auth)[\w.~+/=-]{6,}",
        r"""((?:\?|&(?:amp;)?)[\w.%-]{1,64}=)[^\s&"']+""",  # any name may hold a signature
        rf"((?:{_NOT_SPECIAL}token|key|secret|signature|\bsig|\bpwd)=){_VALUE}",
        rf"""((?:{_ALWAYS_SECRET})["']?[ \t]{{0,3}}[:=][ \t]{{0,3}}){_VALUE}""",
        rf"(--(?:(?:hf|hub|auth)[_-])?(?:token|password|api[_-]key)[ \t]{{1,3}}){_VALUE}",
    )
]
_BY_THEIR_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|pypi-|xox[abp]-|wandb_v1_)"
    r"[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w.-]{30,})"
)
_BASIC = re.compile(r"(\b[Bb]asic\s{1,3})([A-Za-z0-9+/]{4,})=*")
_PASSWORD_WITH_SPACES = re.compile(r"://[^\s/:@]{1,64}:(?!\d+\b)[^\n@]{1,99}@")
_HOMES = re.compile(r"(?<![\w.])(?:(?:/home|/Users|/mnt/[a-z]/Users)/[^/\s]+|\w:\\Users\\[^\\\s]+)")


def redact(text: str) -> str:
    secrets = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    text = _PASSWORD_WITH_SPACES.sub(f"://{_HIDDEN}:@", text)
    text = re.sub(r"(?<=://)(?:(?!://)\S)+", _without_login, text)
    text = _BASIC.sub(_without_basic_login, _BY_THEIR_SHAPE.sub(_HIDDEN, text))
    for pattern in _AFTER_A_LABEL:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"(?<![\w.]){re.escape(home)}\b", "~", text)
    return _HOMES.sub("~", text)


def _without_login(match: re.Match[str]) -> str:
    """Of what follows `://`. People leave `@`, `/`, `?` and `#` in passwords unescaped."""
    address = match[0]
    host = address.partition("/")[0]
    # With no password, an `@` in the path is a git revision or a package's scope.
    end = (address if ":" in host else host).rfind("@")
    address = _HIDDEN + address[end:] if end >= 0 else address
    return re.sub(r"\?[\w.~%+/-]{8,}$", f"?{_HIDDEN}", address)


def _without_basic_login(match: re.Match[str]) -> str:
    """`Basic` is also a word, so what follows must decode to `user:password`."""
    whole_groups = match[2] + "A" * (-len(match[2]) % 4)
    login = base64.b64decode(whole_groups)
    return match[1] + _HIDDEN if b":" in login and login[:-2].isascii() else match[0]
