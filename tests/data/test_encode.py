"""Tokens and labels, on made-up templates and against transformers on real ones."""

import json
import random
import subprocess

import pytest
from tokenizers import AddedToken

from gpuready.base.files import hash_file
from gpuready.data import cache
from gpuready.data.encode import Encoder
from gpuready.data.word_cache import CachingEncoder
from gpuready.facts import Facts, Options
from gpuready.model.files import open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.workers.token_store import TokenReader
from standins import sentencepiece
from standins.project import CHATML, turns

REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u00a0",
    "\x1f",
    "\0",
    "red",
    "'s",
    "12",
    "7",
    "!",
    ".",
    "é",
    "e\u0301",
    "語",
    "🙂",
    "<|im_end|>",
    "<|end_of_text|>",
    "END 12",
]
SYSTEM = {"role": "system", "content": "Be brief."}
# The first moves the system prompt to the last question; the second gives the last answer a header.
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{% if loop.revindex <= 2 %}"
    "{{ messages[0].content }}{% endif %}{{ m.content }}[A]{% else %}{{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
THINKS_LAST = CHATML.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}<t/>{% endif %}{{ m.content }}"
)
ORACLE = """
import json, sys, transformers
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
def encode(messages, tools, **options):
    return tokenizer.apply_chat_template(messages, tools=tools, **options)["input_ids"]
for row in json.load(sys.stdin):
    messages, tools = row["messages"], row.get("tools")
    ids = encode(messages, tools)
    trained = [0] * len(ids)
    for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start = len(encode(messages[:n], tools, add_generation_prompt=True))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        trained[start:end] = [1] * (end - start)
    print(json.dumps([ids, trained]))
"""


@pytest.fixture(params=REAL)
def real_folder(request, tmp_path):
    return open_model(Project(tmp_path), request.param).folder


def trained_text(project, messages, template=CHATML):
    project.edit("tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer(project.model)
    (example,) = Encoder(tokenizer, completions_only=True).encode([{"messages": messages}])
    assert example.stops
    return tokenizer.decode(
        [token for token, on in zip(example.ids, example.trained, strict=True) if on]
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, "red<|im_end|>oak<|im_end|>"),
        (
            CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
            "red<|im_end|>oak<|im_end|>",
        ),
        (MOVES_SYSTEM, "red<|im_end|>oak<|im_end|>"),
        (THINKS_LAST, "red<|im_end|><t/>oak<|im_end|>"),
    ],
)
def test_only_the_answers_and_their_ends_are_trained(small_project, template, expected):
    assert (
        trained_text(small_project, [SYSTEM, *turns("say red", "red", "oak red", "oak")], template)
        == expected
    )


def test_a_turn_of_weight_0_is_context_only(small_project):
    messages = turns("a", "wrong", "b", "right")
    messages[1]["weight"] = 0
    assert trained_text(small_project, messages) == "right<|im_end|>"


def test_a_typed_stop_token_does_not_end_the_trained_part(small_project):
    assert trained_text(small_project, turns("a", "b<|im_end|>c")) == "b<|im_end|>c<|im_end|>"


def test_tokens_and_labels_match_transformers(real_folder, torch_python):
    rows = [
        {"messages": turns("What is  12345?", "It is\n\n    a number.")},
        {"messages": [SYSTEM, *turns("Café 🙂", "Oui", "Again", "Oui")]},
    ]
    if "granite" in str(real_folder):
        rows.append(
            {"messages": turns("Rain?", "No."), "tools": [{"name": "rain", "about": "<é>"}]}
        )
    done = subprocess.run(
        [torch_python, "-c", ORACLE, real_folder],
        input=json.dumps(rows),
        capture_output=True,
        text=True,
        check=True,
    )
    ours = Encoder(Tokenizer(real_folder), completions_only=True).encode(rows)
    assert [[list(e.ids), list(e.trained)] for e in ours] == list(
        map(json.loads, done.stdout.splitlines())
    )


@pytest.mark.parametrize(
    ("variant", "by_word"),
    [
        ("as shipped", True),
        ("punctuation takes newlines", True),
        ("a token of two digits", True),
        ("prefix space", False),
        ("whitespace keeps its last space", False),
    ],
)
def test_cached_tokens_equal_whole_text_tokens(real_folder, variant, by_word):
    from tokenizers import Regex, pre_tokenizers

    tokenizer, chance = Tokenizer(real_folder), random.Random(0)
    tokenizer.backend.add_special_tokens(["END 12"])
    if variant == "prefix space":
        tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif variant == "a token of two digits":
        tokenizer.backend.add_tokens(["27"])
    elif variant != "as shipped":
        words = Regex(
            r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            if variant == "punctuation takes newlines"
            else r" ?\S+|\s+"
        )
        steps = [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    texts = ["".join(chance.choices(FRAGMENTS, k=25)) for _ in range(500)]
    encoder = CachingEncoder(tokenizer)
    places = [[(0, n), (n, len(text))] for text in texts for n in [chance.randrange(len(text))]]
    encoded = encoder.encode(texts, places)
    assert [list(item.ids) for item in encoded] == list(map(tokenizer.encode, texts))
    assert encoder.by_word == by_word
    encoder._boundaries = None
    assert encoder.encode(texts, places) == encoded


@pytest.mark.parametrize("style", sentencepiece.STYLES)
def test_sentencepiece_words_give_the_tokens_of_the_whole_text(small_project, style):
    chance = random.Random(2)
    fragments = [*FRAGMENTS, " ", " red", "▁", "<r>", "<l>", "<n>"]
    texts = ["".join(chance.choices(fragments, k=chance.randrange(1, 25))) for _ in range(800)]
    special = ["<|im_end|>", AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True)]
    backend = sentencepiece.train(texts[:50], 200, special, style)
    backend.add_tokens(["<n>"])
    backend.save(str(small_project.model / "tokenizer.json"))
    encoder = CachingEncoder(Tokenizer(small_project.model))
    spans = [[(0, n), (n, len(text))] for text in texts for n in [chance.randrange(len(text))]]
    encoded = encoder.encode(texts, spans)
    assert encoder.by_word
    encoder._boundaries = None
    assert encoder.encode(texts, spans) == encoded


def test_words_stay_right_from_batch_to_batch_and_when_forgotten(real_folder, monkeypatch):
    monkeypatch.setattr("gpuready.data.word_cache._MOST_CACHED_TOKENS", 300)
    tokenizer, chance = Tokenizer(real_folder), random.Random(1)
    encoder = CachingEncoder(tokenizer)
    for _ in range(100):
        texts = ["".join(chance.choices(FRAGMENTS, k=chance.randrange(12))) for _ in range(5)]
        encoded = encoder.encode(texts, [()] * len(texts))
        assert [list(item.ids) for item in encoded] == list(map(tokenizer.encode, texts))
    assert encoder.by_word


@pytest.mark.parametrize("completions_only", [True, False])
def test_inspect_shows_the_very_tokens_that_the_trainer_reads(
    gpuready, small_project, completions_only
):
    small_project.set(training={"train_on_completions_only": completions_only})
    stored = TokenReader(Facts(Project.find(), Options()).data.scans[0].folder)[6]
    shown = gpuready("inspect", "--row", "7", "--json").json
    assert stored == {"input_ids": shown["input_ids"], "labels": shown["labels"]}
    assert (-100 in stored["labels"]) == completions_only


def test_the_token_cache_is_not_used_by_other_code(small_project, monkeypatch):
    def folder():
        cache._code_version.cache_clear()
        return Facts(Project.find(), Options(device="cpu")).data.scans[0].folder

    def edited(path):
        return "other" if path.name == "answers.py" else hash_file(path)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "hash_file", edited)
        other = folder()
    assert other != folder() == folder()


def test_inspect_marks_what_is_trained_and_what_is_cut(gpuready, small_project):
    small_project.put(2, turns("a", "red green blue"))
    assert "assistant\n⟦red green blue<|im_end|>⟧" in gpuready("inspect", "--row", "2").out
    small_project.set(
        model={
            "max_seq_length": len(gpuready("inspect", "--row", "2", "--json").json["labels"]) - 3
        }
    )
    assert "⟦red green⟧✂ blue" in gpuready("inspect", "--row", "2").out
    assert "no row begins on line 99" in gpuready("inspect", "--row", "99").err
