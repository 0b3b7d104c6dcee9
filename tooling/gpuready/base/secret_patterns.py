"""Where a text holds a credential.

The text may be a log with megabytes on one line, so no pattern here may fail after an unbounded
scan that it could begin again at the next character. Each is compiled only when a text holds its
hint, which keeps `preflight --quick` quick. detect-secrets would cost it 0.1 s to import, and
knows neither Hugging Face's tokens nor Weights & Biases'.
"""

from __future__ import annotations

import base64
import functools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

HIDDEN = "REDACTED"
Likelihood = Literal["surely", "perhaps"]


class Span(NamedTuple):
    start: int
    end: int


# By their hints. These are credentials wherever they stand, or their group is if they have one.
_SHAPES = {
    "hf_": r"(?<![A-Za-z])hf_[A-Za-z0-9]{20,}",
    "api_org_": r"\bapi_org_[A-Za-z0-9]{20,}",
    "wandb_v1_": r"\bwandb_v1_[\w-]{16,}",
    "local-": r"\blocal-[0-9a-f]{40}\b",
    "gh": r"\bgh[pousr]_[A-Za-z0-9]{16,}",
    "github_pat_": r"\bgithub_pat_\w{16,}",
    "glpat-": r"\bglpat-[\w.-]{16,}",
    "sk-": r"(?<![\w-])sk-(?=[\w-]{0,99}?[A-Za-z0-9]{16})[\w-]+",
    "k_": r"\b(?:[sr]k_(?:live|test)|gsk)_[A-Za-z0-9]{16,}",
    "rpa_": r"\brpa_[A-Za-z0-9]{30,}",
    "r8_": r"\br8_[A-Za-z0-9]{30,}",
    "npm_": r"\bnpm_[A-Za-z0-9]{30,}",
    "dckr_pat_": r"\bdckr_pat_[\w-]{16,}",
    "dapi": r"\bdapi[0-9a-f]{32}",
    "nvapi-": r"\bnvapi-[\w-]{30,}",
    "xai-": r"\bxai-[A-Za-z0-9]{30,}",
    "tskey-": r"\btskey-[\w-]{16,}",
    "pypi-age": r"\bpypi-AgE[\w-]{16,}",
    "xox": r"\bxox[a-z]-[\w-]{10,}",
    "kia": r"\bAKIA[A-Z0-9]{16}\b",
    "asia": r"\bASIA[A-Z0-9]{16}\b",
    "aiza": r"\bAIza[\w-]{30,}",
    "ya29.": r"\bya29\.[\w.-]{20,}",
    "eyj": r"(?<!world_info=)\beyJ[\w.-]{30,}",
    ":aa": r"(?<!\d)\d{6,12}:AA[\w-]{30,}",  # a Telegram bot's
    "private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----((?:\s|\\[nr])*"
    r"[A-Za-z0-9+/=]{16}(?:(?:\s|\\[nr]){0,9}[A-Za-z0-9+/=])*)",
    "hooks.": r"hooks\.(?:slack|zapier)\.com/\w{1,20}/([\w/-]{8,})",
    "/services/t": r"/services/(T\w{4,20}/B\w{4,20}/\w{8,})",  # as urllib3 gives Slack's
    "hook": r"/(?:api/webhooks|webhookb2|webhook|v2/hook)/([\w@/-]{20,})",
    "hc-ping.com": r"hc-ping\.com/([\w-]{16,})",
    "api.telegram.org": r"api\.telegram\.org/bot([\w:-]{16,})",
}

_GAP = r"""["']?,?[ \t]{1,9}["']?"""  # between two words, in a shell's form or in Python's list
_WORD = r"""[^\s"',]{1,999}"""
_SOME_WORDS = rf"(?:{_GAP}{_WORD}){{0,6}}?"
# By their hints. What their group holds is a credential in a message, but may be an example in a
# row of data.
_PLACES: tuple[tuple[str, str, Likelihood], ...] = (
    # People leave `@`, `/`, `?`, `#` and even spaces in passwords unescaped.
    # An address that was taken for a path has lost a slash.
    (":/", r""":/{1,2}([^\s/:@]{0,64}:(?!\d{1,5}(?:[\s"',)]|/\D))"""
     r"""(?:(?!://)[^\s"]){1,999})@""", "surely"),
    ("://", r"""://([^\s/:@]{1,64}:(?!\d+\b)(?:(?!://)[^\n@]){1,99})@""", "surely"),
    ("://", r"""://(?!git@)([^\s/:@"']{1,999})@""", "surely"),
    ("://", r"""://[^\s?]{1,300}\?([\w.~%+/-]{8,})(?![\w.~%+/=-])""", "perhaps"),
    ("sig", r"(?i)[?&;][\w-]{0,20}sig(?:nature)?=([\w.~%+/=-]{1,999})", "surely"),
    ("?", r"[?&;](?!rev|ref|commit|sha|hash|v=)[\w.%-]{1,64}=([\w.~%+/=-]{1,999})", "perhaps"),
    ("authorization", r"""(?i)authorization["']?\]?\s{0,3}[:=,]\s{0,3}(?:b?["'])?"""
     r"""(?:(?:bearer|basic|token|key|bot|apikey) )?"""
     r"""(?!(?:bearer|basic|token) )([^\s"',}]+)""", "surely"),
    ("cookie", r"""(?i)\bcookie["']?\s{0,3}[:=]\s{0,3}["']?([\w.-]{1,99}=[^\n"']+)""", "surely"),
    ("bearer", r"(?i)\bbearer\s{1,3}(?!tokens?\b|auth)([\w.~+/=-]{6,})", "surely"),
    ("login", rf"\blogin{_SOME_WORDS}{_GAP}-[pkt]{_GAP}({_WORD})", "surely"),
    ("login", rf"\blogin(?:{_GAP}--?[\w-]{{1,20}}(?:=\S{{1,99}}|{_GAP}http{_WORD})?){{0,4}}"
     rf"""(?:{_GAP}|\(["'])([\w-]{{1,999}})""", "perhaps"),
    ("login", r"""\becho (?:-n )?["']?([^\s"']{1,999})["']? ?\|[^|\n]{0,99}\blogin\b""", "surely"),
    ("sshpass", rf"\bsshpass{_GAP}-p(?:{_GAP})?({_WORD})", "surely"),
    ("curl", rf"""\bcurl{_SOME_WORDS}{_GAP}(?:-u|--user){_GAP}"""
     rf"""[^\s:]{{0,99}}:({_WORD})""", "surely"),
    ("auth", r"""(?i)auth(?:=\(|\()["'][^"']{0,99}["'], ?["']([^"']{1,999})""", "surely"),
    ("machine", r"\bmachine \S{1,99}\s{1,9}login \S{1,99}\s{1,9}password (\S+)", "surely"),
)  # fmt: skip

_NAME_HINT = r"token|key|secret|pass|pwd|credential|auth|sig|webhook|dsn|pat\b"
_LABEL = (
    r"(?<![\w.-])(?P<name>(?:(?i:api|access|secret) (?=(?i:key|token)\b))?[\w.-]{3,99})"
    r"""(?: provided| is(?= \w*\d))?(?:\\?["']\]?)?"""
    r"""(?P<sign>[ \t]{0,40}(?:=>?|:)[ \t]{0,40}|,? {1,40}|\t)"""
)
_VALUE = (
    r"""[bf]?(?P<quote>\\?["'])(?P<quoted>[^\n]{0,4096}?)(?P=quote)"""
    r"""|(?:\\?["'])?(?P<bare>(?:[^\s"'`&]{1,20}|&(?![\w;-]{1,40}=)){1,99})"""
)
_SURELY = (
    r"(?:pass(?:wor|w)d|passphrase|secret|credentials?|authtoken|_(?:pass|pwd|pat)"
    r"|(?:api|access|secret|private|account|license|auth|subscription|app)_?key(?:_id)?)(?:_\d+)?$"
)
_PERHAPS = r"(?:^|_)(?:\w*token|key|secret|password|sig|signature|auth|pass|pwd|webhook|dsn)(?:_|$)"
# In this field most things called a token or a key are no secret.
_NEVER = (
    r"(?:^|_)(?:[be]os|pad|unk|sep|cls|mask|eo[tmd]|stop|end|start|image|video|audio|vision|special"
    r"|first|last|next|per|new|added|think|sentinel|prefix|suffix|cache|public|sort)_(?:token|key)"
    r"|(?:token|secret|key|auth|password)s?_(?:\w+_)?"
    r"(?:path|file|dir|name|ids?|type|sock|stdin|hash|sha\d*|url|len|length|count|accuracy)$"
)
_PLACEHOLDER = (
    rf"(?:{HIDDEN}.*|None|null|[Tt]rue|[Ff]alse|\W*|[$<{{[(%].*|-.*|\d+\.\d+"
    r"|[\w.]+[([].*|(?:self|args|os)\..*"
    r"|(?:[A-Z]+_)+(?:TOKEN|KEY|PASSWORD|SECRET)|TOKEN"
    r"|(?i:your.*|\w*(?:\.\.\.|xxx+)|\w*token|api_key)|hf_)"
)
_REREAD = 100  # characters, so that `key=key=key=...` does not take quadratic time
_PROSE = r"is|are|was|and|or|not|to|in|for|with|must|needs|requires|cannot|can|flag|option|the|an?"


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> Likelihood | None:
    """Of a variable, a flag or a field."""
    if not re.search(_NAME_HINT, name.lower()):
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[ .-]+", "_", name).lower()
    if re.search(_SURELY, words):
        return "surely"
    if re.search(_NEVER, words):
        return None
    if words.endswith("_token") or name == "TOKEN":
        return "surely"
    return "perhaps" if re.search(_PERHAPS, words) else None


def looks_random(value: str, length: int = 10) -> bool:
    """As keys do, and words, names and numbers do not."""
    if re.search(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-", value):
        return True
    runs = re.findall(r"[A-Za-z0-9+]+", value)
    return any(
        len(run) >= length
        and not run.isdecimal()
        and (len(re.findall(r"\d", run)) > 1 or len(run) >= 2 * length)
        for run in runs
    )


def is_secret(value: str, likelihood: Likelihood | None, *, in_data: bool = False) -> bool:
    if not likelihood or value.startswith(HIDDEN):
        return False
    is_path = value.startswith(("/", "~/", "./")) and not looks_random(value, 16)
    if in_data or likelihood == "perhaps":
        return not is_path and looks_random(value, 16 if in_data else 10)
    if looks_random(value) and not re.match(r"[$<{]|[\w.]+[([]", value):
        return not is_path
    return not is_path and not re.fullmatch(_PLACEHOLDER, value)


def secrets_in(text: str, *, in_data: bool) -> Iterator[Span]:
    lower = text.lower()
    for hint, pattern in _SHAPES.items():
        if hint in lower:
            yield from (Span(*m.span(m.lastindex or 0)) for m in re.finditer(pattern, text))
    for hint, pattern, likelihood in _PLACES:
        for match in re.finditer(pattern, text) if hint in lower else ():
            value = match[1].partition(":")[2] or match[1] if hint.startswith(":/") else match[1]
            if is_secret(value, likelihood, in_data=in_data):
                yield Span(*match.span(1))
    if "basic " in lower:
        yield from _basic_logins(text)
    if re.search(_NAME_HINT, lower):
        yield from _labelled(text, in_data)


def _basic_logins(text: str) -> Iterator[Span]:
    """`Basic` is also a word, so what follows must decode to `user:password`."""
    for match in re.finditer(r"\b[Bb]asic (([A-Za-z0-9+/]{8,})=*)", text):
        login = base64.b64decode(match[2] + "A" * (-len(match[2]) % 4))
        if b":" in login and login[:-2].isascii():
            yield Span(*match.span(1))


def _labelled(text: str, in_data: bool) -> Iterator[Span]:
    """`NAME=VALUE`, `NAME: VALUE`, `--NAME VALUE`, and the same with quotes."""
    done, judged = 0, dict[str, int]()  # how far each name's values were read
    for label in re.finditer(_LABEL, text):
        if label.start() < done or not (likelihood := is_secret_name(name := label["name"])):
            continue
        if label.end() < judged.get(name, 0) - _REREAD:
            continue
        if not (found := re.compile(_VALUE).match(text, label.end())):
            continue
        group = "quoted" if found["quote"] else "bare"
        value = found["quoted"] if found["quote"] else found["bare"].rstrip(",;.)]}")
        span = Span(found.start(group), found.start(group) + len(value))
        judged[name] = span.end
        sign, is_flag = label["sign"].strip(), name.startswith("--")
        if re.fullmatch(r"""token(?:=|\\?["']: ?)""", label[0]):
            likelihood = "surely"
        is_word = group == "bare" and value.isalpha() and sign != "="
        goes_on = re.compile(r" [A-Za-z`]").match(text, span.end)
        if (
            (sign in ("", ",") and not is_flag)
            or (is_word and (re.fullmatch(_PROSE, value) if is_flag else goes_on))
            or (value.isdecimal() and name.lower().endswith("token") and len(value) < 8)
        ):
            # In a sentence, a bare `key` or `token` may be followed by any name or hash.
            if likelihood == "perhaps" and not (is_flag or looks_random(value, 24)):
                continue
            likelihood = "perhaps"
        if is_secret(value, likelihood, in_data=in_data):
            done = span.end
            yield span
