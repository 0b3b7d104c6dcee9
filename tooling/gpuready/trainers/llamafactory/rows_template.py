"""LLaMA-Factory's templates, which are lists of slots and not Jinja."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.model.template import ChatTemplate, TemplateError

if TYPE_CHECKING:
    from gpuready.data.rows.tokenizer import RowTokenizer
    from gpuready.trainers.source import Source

# In the newest release that we know. An installed one is asked instead.
FOR_TEXT = """
    aeva alpaca bailing bailing_v2 breeze chatglm3 chatml chatml_de cohere cpm4 dbrx deepseek
    deepseek3 deepseekcoder deepseekr1 default empty ernie ernie_nothink exaone falcon falcon_h1
    fewshot gemma gemma2 glm4 glm4_7 glm4_moe glmz1 gpt_oss granite3 granite4 hunyuan hunyuan_small
    hy3 index intern2 lfm2 llama2 llama2_zh llama3 mimo mimo_v2 minimax1 minimax2 ministral mistral
    moonlight olmo openchat openchat-3.6 opencoder phi phi4 phi4_mini phi_small qwen qwen3
    qwen3_nothink sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 vicuna xuanyuan
    yi youtu yuan zephyr
""".split()  # noqa: SIM905
WITH_MEDIA = """
    dots_ocr ernie_vl gemma3 gemma3n gemma4 gemma4n glm4_5v glm4v glm_ocr granite3_vision intern_s1
    intern_vl keye_vl kimi_vl lfm2_vl llama4 llava llava_next llava_next_llama3 llava_next_mistral
    llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi
    mimo_vl minicpm_o minicpm_v minicpm_v_4_6 ministral3 mistral_small mllama paligemma
    paligemma_chat pixtral qwen2_audio qwen2_omni qwen2_vl qwen3_5 qwen3_5_nothink qwen3_6
    qwen3_omni qwen3_omni_nothink qwen3_vl qwen3_vl_nothink video_llava yi_vl youtu_vl
""".split()  # noqa: SIM905
NAMES = sorted(FOR_TEXT + WITH_MEDIA)
CONTENT = "{{content}}"
# Each is text, a role such as {"eos_token"}, or one token as {"token": "<x>"}.
Slots = list[Any]
_SLOTS = ("user", "assistant", "system", "observation", "prefix")
_PLAIN = ("default_system", "stop_words", "thought_words", "efficient_eos", "replace_eos")
_NO_MATTER = {"name", "format_function", "format_tools", "tool_call_words", "mm_plugin",
              "replace_jinja_template", "enable_thinking", "preserve_thinking"}  # fmt: skip
_CLASSES: dict[str, dict[str, Any]] = {
    "Template": {},
    "Llama2Template": {"system_in_user": True},
    "ReasoningTemplate": {"reasons": True},
    "Glm47ReasoningTemplate": {"reasons": True, "opens_thought": False},
}


@dataclass(frozen=True, kw_only=True)
class Template:
    user: Slots
    assistant: Slots
    system: Slots
    observation: Slots
    prefix: Slots
    default_system: str = ""
    stop_words: tuple[str, ...] = ()
    thought_words: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    efficient_eos: bool = False  # the end token is added once, after the last answer
    replace_eos: bool = False  # with the first stop word
    system_in_user: bool = False
    reasons: bool = False  # an answer with no thought gets an empty one
    opens_thought: bool = True

    @property
    def empty_thought(self) -> str:
        return self.thought_words[0] * self.opens_thought + self.thought_words[1]

    @property
    def single_tokens(self) -> list[str]:
        slots = (*self.user, *self.assistant, *self.system, *self.prefix)
        return [str(slot.get("token")) for slot in slots if isinstance(slot, dict)]

    def has_thought(self, answer: str) -> bool:
        return any(word.strip() in answer for word in self.thought_words)

    def without_thought(self, answer: str) -> str:
        pattern = ".*?".join(map(re.escape, self.thought_words))
        return re.sub(pattern, "", answer, flags=re.DOTALL).lstrip("\n")


def registered(installed: Source) -> dict[str, dict[str, ast.expr]]:
    """The arguments of each template that is registered in its source, by name."""
    calls = (
        {str(argument.arg): argument.value for argument in node.keywords}
        for node in ast.walk(installed.tree("llamafactory.data.template"))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("register_template")
    )
    return {str(n.value): call for call in calls if isinstance(n := call.get("name"), ast.Constant)}


def takes_media(arguments: dict[str, ast.expr]) -> bool:
    """Such a template needs the model's processor, even for text."""
    plugin = arguments.get("mm_plugin")
    keywords = plugin.keywords if isinstance(plugin, ast.Call) else []
    return any(
        argument.arg in ("image_token", "video_token", "audio_token") for argument in keywords
    )


def from_arguments(arguments: dict[str, ast.expr]) -> Template | None:
    """None if they are more than the plain values that we can read."""
    given = {name: node for name, node in arguments.items() if name not in _NO_MATTER}
    try:
        kind = ast.unparse(given.pop("template_class")) if "template_class" in given else "Template"
        options = {name: ast.literal_eval(given.pop(name)) for name in _PLAIN if name in given}
        slots = {n: _slots(given.pop(f"format_{n}")) for n in _SLOTS if f"format_{n}" in given}
        return None if given else _with_defaults(slots, options | _CLASSES[kind])
    except (ValueError, LookupError, TypeError):
        return None


def _slots(formatter: ast.expr) -> Slots:
    keywords = formatter.keywords if isinstance(formatter, ast.Call) else []
    return list(ast.literal_eval({argument.arg: argument.value for argument in keywords}["slots"]))


def _with_defaults(slots: dict[str, Slots], options: dict[str, Any]) -> Template:
    user = slots.get("user", [CONTENT])
    answer = [CONTENT] if options.get("efficient_eos") else [CONTENT, {"eos_token"}]
    defaults: dict[str, Any] = {
        "user": user,
        "assistant": answer,
        "system": [CONTENT],
        "observation": user,
        "prefix": [],
    }
    return Template(**{**defaults, **slots, **options})


EMPTY = _with_defaults({"assistant": [CONTENT]}, {})


def from_jinja(chat: ChatTemplate, tokenizer: RowTokenizer) -> Template:
    """As LLaMA-Factory does when `template` is not set. Raises TemplateError where it would."""
    prefix = tokenizer.decode(tokenizer.with_special_tokens([]))

    def render(*roles: str, system: str = CONTENT) -> str:
        turns = [{"role": r, "content": system if r == "system" else CONTENT} for r in roles]
        return chat.apply(turns, add_generation_prompt=roles[-1] == "user").text[len(prefix) :]

    system, user = render("system"), render("user")
    answer = render("user", "assistant")[len(user) :]
    reasons, default = "<think>" in answer, ""
    if (extra := len(user) - len(render("system", "user", system=""))) > 0:
        default = user[max(system.find(CONTENT), 0) :][:extra]
        user = user[len(system.replace(CONTENT, default, 1)) :]
    answer = re.sub("</?think>", "", answer).lstrip("\n")
    if not all(CONTENT in slot for slot in (system, user, answer)):
        raise TemplateError("the chat template does not show each kind of message by itself")
    slots = {"user": [user], "assistant": [answer], "system": [system], "prefix": [prefix]}
    return _with_defaults(slots, {"default_system": default, "reasons": reasons})


def stand_in(tokenizer: RowTokenizer) -> Template:
    """For lengths alone, where the named template cannot be read."""
    try:
        return from_jinja(tokenizer.stand_in_template(), tokenizer)
    except TemplateError:
        chatml = tokenizer.template(NAMED_TEMPLATES["chatml"].source(tokenizer.eos, with_bos=True))
        return replace(from_jinja(chatml, tokenizer), prefix=[{"bos_token"}])
