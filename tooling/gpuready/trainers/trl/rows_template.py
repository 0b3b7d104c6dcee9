"""The chat template that TRL renders with. For assistant_only_loss it has some of its own."""

from __future__ import annotations

import ast
import hashlib
from typing import TYPE_CHECKING

from gpuready.data.record import Row
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import Format
from gpuready.trainers.trl.rows_settings import RELEASE, Settings

if TYPE_CHECKING:
    from gpuready.trainers.source import Source

_MODULE = "trl.chat_template_utils"
# Of the templates that the newest release that we know replaces. An installed one is asked instead.
REPLACED = """
    013eed60 01ee1742 03b1bbff 040344d1 0a64db92 0b5c439b 0d7e56ca 1701110c 1b836156 1d35a24a
    2147c474 22e97ba0 2364b8e2 26a59556 273d8e0e 2c17243a 2d3c724b 2f1b4d75 32bf2564 33204f1a
    36e3a42e 3802169b 3b74d76d 3b8267e5 4039eed0 40c21f34 43a92aac 444819b8 44f81586 45690185
    45a1d563 49a944c9 4e991836 53671bac 5504d163 55b2f4a2 563b1ce7 56a1447a 58933db7 603a42db
    64f85b19 6a1015c4 6b9d4f09 6cd0e94d 6d549883 6e50812c 781d1094 78d976a4 79320228 82753bef
    83000508 872be49d 87a2728c 8b645fb3 8d9e3a3c 90c33aee 93c0e9aa 94899c0f 9aa76abe 9aeb7eac
    9d1a7ef7 9d879ef9 9f227ebd a0006a72 a0bc6f6f a4aee8af a4c9919c a55ee1b1 a7dbce59 ad18adf3
    af16f654 af80b984 af9c0233 b48c47f6 b6835114 ba03a121 bbc58aad c3cf9e34 c64086c5 cbb504cb
    ceede2b0 cef18740 d63ad536 d6bcdfaa d82792f9 dadad29f dbbb99fb dcaee66d dedbb4da e84f32a2
    eba6e269 ecd6ae51 edbb35ef f5186d42 fb2b8736 fe412041 febf5892
""".split()  # noqa: SIM905


def digest(template: str) -> str:
    return hashlib.sha256(template.removesuffix("\n").encode(errors="replace")).hexdigest()[:8]


def replacements(installed: Source) -> dict[str, str]:
    """The template that it trains with, by the digest of the model's own."""
    function = "get_training_chat_template"
    if not any(
        isinstance(n, ast.Name) and n.id == function
        for n in ast.walk(installed.tree("trl.trainer.sft_trainer"))
    ):
        return {}
    body = installed.tree(_MODULE).body
    values = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}

    def text(node: ast.AST) -> str | None:
        """Of a name that is assigned a template, or the content of its file."""
        for part in ast.walk(values.get(ast.unparse(node), ast.Pass())):
            if isinstance(part, ast.Constant) and str(part.value).endswith(".jinja"):
                path = installed.file(f"trl/chat_templates/{part.value!s}")
                return path.read_text(encoding="utf-8") if path else None
        value = values.get(ast.unparse(node))
        return str(value.value) if isinstance(value, ast.Constant) else None

    found: dict[str, str] = {}
    for node in (n for f in body if getattr(f, "name", None) == function for n in ast.walk(f)):
        match node:
            case ast.If(test=test, body=[ast.Return(value=ast.Name() as name)]) if new := text(
                name
            ):
                olds = (text(n) for n in ast.walk(test) if isinstance(n, ast.Name))
                found |= {digest(old): new for old in olds if old}
    return found


def load(form: Format, rules: Settings) -> str:
    """Sets the format's template, and gives its name."""
    tokenizer, path = form.tokenizer, rules.template_path
    template, name = tokenizer.own_template(), "the tokenizer's chat template"
    if path.value.endswith((".jinja", ".j2")):
        if not (file := rules.file.resolve(path.value)).is_file():
            raise Fault(
                "model.no-template", f"there is no {path.value}", f"correct {path.key}", path.where
            )
        template, name = tokenizer.template(file), path.value
    elif path.value:
        form.approximate = f"{path.key} names another tokenizer, whose template is not fetched"
        form.template, form.stands_in = tokenizer.stand_in_template(), True
        return f"the chat template of {path.value}"
    if template is None:
        reason = "the rows are conversations, and the tokenizer has no chat template"
        fix = "use the model's instruct variant"
        fix += f", or set {path.key} to a Jinja file" * (rules.method in ("sft", "reward"))
        raise Fault("model.no-template", reason, fix, path.where)
    form.template, only, installed = template, rules.answers_only, rules.installed
    if not only.value:
        return name
    if installed and (own := replacements(installed).get(digest(template.source))):
        form.template = tokenizer.template(own)
    elif template.marks_generation:
        return name
    elif not installed and digest(template.source) in REPLACED:
        form.stands_in = True
        form.approximate = "TRL is not installed here, and it has its own form of this template"
    else:
        version = installed.version if installed else RELEASE
        reason = (
            f"{only.key} needs {{% generation %}} marks; {name} has none, and TRL {version} has no"
            " form of it that does"
        )
        fix = f"set {path.key} to a template that marks the answers, or take {only.key} out"
        raise Fault(
            "model.no-template", reason, fix, only.where, Effect.STOPS if installed else Effect.NONE
        )
    return "TRL's own form of the chat template"


def likely_answers(form: Format, turns: list[Row], text: str) -> list[tuple[int, int]]:
    """Where a template with marks would put them: each answer's text, and its end token."""
    spans, end, eos = [], 0, form.tokenizer.eos
    for turn in turns:
        content = turn.get("content")
        content = content.strip() if isinstance(content, str) else ""
        start = max(text.find(content, end), end)
        end = min(start + len(content), len(text))
        if turn.get("role") == "assistant":
            end = min(end + (len(eos) if text.startswith(eos, end) else 1), len(text))
            spans.append((start, end))
    return spans
