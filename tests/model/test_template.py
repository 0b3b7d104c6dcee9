"""Chat templates: what they are given, and the limits that they run within."""

import pytest

from gpuready.model import sandbox
from gpuready.model.errors import UnknownEndToken
from gpuready.model.template import ChatTemplate, RunawayTemplate
from gpuready.model.tokenizer import Tokenizer
from standins.project import CHATML, turns

LOOP = "{% for a in range(99999) %}"
DOUBLE = "{% set ns = namespace(x='ab') %}{% for a in range(99) %}STEP{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        LOOP * 3 + "{% endfor %}" * 3,
        "{% for a in [1] * 9 %}" * 12 + "{% endfor %}" * 12,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
        LOOP + "{{ 'a' * 99999 }}{% endfor %}",
        DOUBLE.replace("STEP", "{% set ns.x = ns.x ~ ns.x %}"),
        DOUBLE.replace("STEP", "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"),
        "{{ 'a' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.center(10 ** 10) }}",
        "{{ ('a' * 99999) | replace('a', 'a' * 99999) }}",
    ],
)
def test_a_template_that_runs_away_is_stopped_at_a_stated_limit(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.1)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1_000_000)
    with pytest.raises(RunawayTemplate, match=r"\d.*, which is the limit"):
        ChatTemplate(source, {}).apply(turns("a"))


def test_long_loops_keep_their_loop_variable():
    source = "{% for m in messages %}{% if loop.last %}{{ loop.length }}{% endif %}{% endfor %}"
    assert ChatTemplate(source, {}).apply(turns(*"a" * 500)).text == "500"


def test_null_keys_go_and_reasoning_has_every_name():
    template = ChatTemplate(
        "{% for m in messages %}{{ m.content }}{{ m.thinking }}{{ m.reasoning_content }}"
        "{% endfor %}",
        {},
    )
    assert template.apply([{"content": None, "thinking": None, "reasoning": "r"}]).text == "rr"


def test_generation_blocks_are_found():
    marked = CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    template = ChatTemplate(marked, {})
    for _ in range(2):
        text, spans = template.apply(turns("one", "two"))
        assert [text[start:end] for start, end in spans] == ["one", "two"]
    assert (template.marks_generation, ChatTemplate(CHATML, {}).marks_generation) == (True, False)


def test_a_conversation_with_tools_gets_the_template_for_them(small_project):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    small_project.edit("tokenizer_config.json", chat_template=named)
    template = Tokenizer(small_project.model).template
    assert [template.apply(turns("a"), tools).text for tools in (None, [{}])] == [
        "default",
        "tool_use",
    ]


@pytest.mark.parametrize("end", [None, "<|endoftext|>"])
def test_chatml_can_be_named_with_an_end_token(small_project, end):
    small_project.edit("tokenizer_config.json", chat_template=None, eos_token="<|im_start|>")
    tokenizer = Tokenizer(small_project.model, "chatml", end)
    end = end or "<|im_end|>"
    text = tokenizer.template.apply(turns("a"), add_generation_prompt=True).text
    assert text == f"<|im_start|>user\na{end}\n<|im_start|>assistant\n"
    assert tokenizer.backend.token_to_id(end) in tokenizer.stop_ids


def test_an_end_token_must_be_one_token(small_project):
    with pytest.raises(UnknownEndToken, match=r"did you mean <\|im_end\|>"):
        Tokenizer(small_project.model, "chatml", "<|im_end>")
