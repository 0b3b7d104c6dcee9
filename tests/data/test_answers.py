"""What is trained under templates with the habits of real ones. The templates are our own."""

import json

import pytest
import tokenizers

from gpuready.data.encode import Encoder
from gpuready.data.record import BadRow
from gpuready.model.tokenizer import Tokenizer
from standins.project import CHATML, turns

TOOLS = [{"type": "function", "function": {"name": "rain"}}]
RESULT = {"role": "tool", "content": "no"}
ROLES_STOP = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ENDS_DIFFER = CHATML.replace(
    "<|im_end|>\n", "{{ '<|im_end|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
)
STRIPS_THOUGHT = CHATML.replace("m.content", "m.content.split('</think>')[-1].strip()")
OPENS_THOUGHT = STRIPS_THOUGHT.replace("assistant\n", "assistant\n<think>\n")
THINKS_ON_REQUEST = STRIPS_THOUGHT.replace(
    "{{ m.role }}\n", "{{ m.role }}\n{{ '</think>' if m.role == 'assistant' }}"
).replace("assistant\n", "assistant\n{{ '<think>' if thinking else '</think>' }}")
KEEPS_LAST_THOUGHT = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
).replace("assistant\n", "assistant\n<think>")


def calls_by(expression):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + expression + " }}{% endfor %}"
    return "{{ tools }}" + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)


def call(arguments, **more):
    function = {"name": "rain", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"function": function}], **more}


@pytest.fixture
def encode(small_project):
    """The trained text, with `|` between its stretches, and the example."""

    def run(template, messages, *, stops=(), rstrip=(), completions_only=True, **fields):
        path = str(small_project.model / "tokenizer.json")
        backend = tokenizers.Tokenizer.from_file(path)
        added = ["<|end|>", "<|user|>", "<|assistant|>", "<|tool|>"]
        backend.add_special_tokens([tokenizers.AddedToken(t, rstrip=t in rstrip) for t in added])
        backend.save(path)
        small_project.edit("tokenizer_config.json", chat_template=template)
        ids = [backend.token_to_id(token) for token in stops]
        small_project.edit("generation_config.json", eos_token_id=ids)
        tokenizer = Tokenizer(small_project.model)
        encoder = Encoder(tokenizer, completions_only=completions_only)
        (example,) = encoder.encode([{"messages": messages, **fields}])
        if isinstance(example, BadRow):
            raise example
        stretches = [[]]
        for token, on in zip(example.ids, example.trained, strict=True):
            stretches[-1].append(token) if on else stretches.append([])
        run.text = tokenizer.decode(list(example.ids))
        return " | ".join(map(tokenizer.decode, filter(None, stretches))), example

    return run


def test_an_end_token_that_swallows_the_newline_is_trained_and_a_role_that_does_is_not(encode):
    template = ROLES_STOP.replace("{{ m.content }}", "\n{{ m.content }}<|end|>\n")
    template = template.replace("<|assistant|>", "<|assistant|>\n")
    swallowing = ["<|end|>", "<|assistant|>"]
    trained, example = encode(
        template, turns("a", " b", "c", "d"), stops=["<|end|>"], rstrip=swallowing
    )
    assert (trained, example.stops) == ("b<|end|> | d<|end|>", True)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (turns("a", "b", "c", "d"), "b<|user|> | d<|user|>"),
        ([*turns("a"), call({})], "rain{}<|tool|>"),
        ([*turns("a"), call({}), RESULT, turns("", "b")[1]], "rain{}<|tool|> | b<|user|>"),
    ],
)
def test_where_the_next_role_is_the_stop_token_it_is_added_and_trained(encode, messages, expected):
    trained, example = encode(ROLES_STOP, messages, stops=["<|user|>", "<|tool|>"])
    assert (trained, example.stops) == (expected, True)
    assert not encode(ROLES_STOP, messages)[1].stops


def test_earlier_turns_may_end_in_another_token(encode):
    trained, example = encode(ENDS_DIFFER, turns("a", "end", "c", "d"))
    assert (trained, example.stops) == ("end<|end|> | d<|im_end|>", True)


def test_an_earlier_turn_that_nothing_ends_does_not_stop(encode):
    assert not encode(ENDS_DIFFER.replace("'<|end|>'", "''"), turns("a", "b", "c", "d"))[1].stops


def test_a_generation_prompt_that_is_always_appended_is_left_off(encode):
    template = CHATML.replace("if add_generation_prompt", "if true")
    assert encode(template, turns("a", "b", "c", "d"))[0] == "b<|im_end|> | d<|im_end|>"
    assert encode.text.endswith("d<|im_end|>")


def test_a_role_is_not_trained_where_the_generation_prompt_lacks_it(encode):
    template = calls_by("''").replace("_prompt", "_prompt and messages[-1].role != 'tool'")
    messages = [*turns("a"), call({}), RESULT, turns("", "b")[1]]
    assert encode(template, messages)[0] == "rain<|im_end|> | b<|im_end|>"


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "b", "reasoning_content": "why"},
        {"content": "b", "thinking": "why", "reasoning": None},
        {"content": "b", "reasoning": "why"},
        {"content": "<think>\nwhy\n</think>\n\nb"},
    ],
)
@pytest.mark.parametrize(
    ("template", "before", "expected"),
    [
        (OPENS_THOUGHT, "<think>\n", "why\n</think>\n\nb<|im_end|>"),
        (STRIPS_THOUGHT, "", "<think>\nwhy\n</think>\n\nb<|im_end|>"),
        (THINKS_ON_REQUEST, "<think>", "why</think>b<|im_end|>"),
    ],
)
def test_dropped_reasoning_is_trained_as_it_would_be_generated(
    encode, answer, template, before, expected
):
    trained, example = encode(template, [*turns("a"), {"role": "assistant", **answer}])
    assert (trained, example.dropped) == (expected, None)
    assert encode.text.rstrip().endswith(f"assistant\n{before}{expected}")


def test_earlier_reasoning_that_is_dropped_is_noted(encode):
    messages = [m | {"reasoning": "why"} if n % 2 else m for n, m in enumerate(turns(*"abcd"))]
    trained, example = encode(KEEPS_LAST_THOUGHT, messages)
    assert (trained, example.dropped) == ("b<|im_end|> | why</think>d<|im_end|>", 2)


@pytest.mark.parametrize(
    ("template", "last", "words"),
    [
        (CHATML, {"content": "b", "thinking": "why"}, "the reasoning of message 2"),
        (CHATML.replace("m.content", "m.content.split('/')[-1]"), {"content": "why/b"}, "part of"),
        (
            calls_by("''").replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            {"tool_calls": call({})["tool_calls"] * 2},
            "a tool call",
        ),
        (calls_by("''").removeprefix("{{ tools }}"), call({}), "the row's tools"),
    ],
)
def test_what_a_template_loses_of_the_last_answer_is_an_error(encode, template, last, words):
    tools = TOOLS if "tool_calls" in last else None
    with pytest.raises(BadRow, match=f"leaves out {words}") as caught:
        encode(template, [*turns("a"), {"role": "assistant", **last}], tools=tools)
    assert caught.value.code == "data.template-error"


def test_a_short_tool_result_that_is_left_out_is_noticed(encode):
    template = CHATML.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(BadRow, match=r"message 2 \(tool\)"):
        encode(template, [*turns("no"), RESULT, turns("", "b")[1]])


def test_a_template_may_escape_an_answer(encode):
    template = CHATML.replace("m.content", "m.content | tojson")
    assert encode(template, turns('"a"', "b\nc"))[0] == '"b\\nc"<|im_end|>'


@pytest.mark.parametrize("arguments", [{"in": "Tromsø"}, json.dumps({"in": "Tromsø"})])
@pytest.mark.parametrize(
    "expression",
    [
        "c.function.arguments | tojson",
        "c.function.arguments",
        "'' + c.function.arguments",
        "dict(c.function.arguments.items()) | tojson",
    ],
)
def test_arguments_take_the_form_that_the_template_needs(encode, arguments, expression):
    trained, _ = encode(calls_by(expression), [*turns("a"), call(arguments)], tools=TOOLS)
    assert trained == 'rain{"in": "Tromsø"}<|im_end|>'


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("m.content", "m.content"),
        ("m.content", "m.content + ''"),
        ("<|im_end|>", "{{ eos_token if m.content is defined }}"),
        (
            "{{ m.content }}{% for c in m.tool_calls",
            "{{ m.content or '' }}{% for c in m.tool_calls if m.content is none",
        ),
    ],
)
def test_a_call_without_text_takes_the_form_that_the_template_needs(encode, old, new, content):
    template = calls_by("c.function.arguments | tojson").replace(old, new)
    assert encode(template, [*turns("a"), call({}, content=content)])[0] == "rain{}<|im_end|>"


@pytest.mark.parametrize("flag", [{"weight": 0.0}, {"loss": False}, {"train": "false"}])
def test_a_flagged_answer_is_context_even_when_all_else_is_trained(encode, flag):
    messages = turns("a", "wrong", "b", "right")
    messages[1] |= flag
    assert encode(CHATML, messages)[0] == "right<|im_end|>"
    trained, _ = encode(CHATML, messages, completions_only=False)
    assert trained == encode.text.replace("wrong<|im_end|>", " | ")


def test_a_rows_own_switches_reach_the_template(encode):
    encode("{{ mood }}" + CHATML, turns("a", "b"), chat_template_kwargs={"mood": "calm"})
    assert encode.text.startswith("calm")
