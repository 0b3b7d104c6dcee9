import sys
from types import SimpleNamespace

import pytest
import tokenizers

from engine.support import json_of
from gpuready.base.errors import UserError
from gpuready.engine.generate import TextStream, encode_prompt
from gpuready.model.tokenizer import Tokenizer
from gpuready.tasks.engine import _redacting_printer

GENERATE = ("generate", "--model", "tiny", "--tokens", "12", "--prompt")


def test_generate_uses_the_chat_template_unless_raw(command, tiny):
    chat, raw = (json_of(command, *GENERATE, "$(hi) 'there'", *flag) for flag in ([], ["--raw"]))
    assert tiny.tokenizer.decode(chat["prompt_ids"]) == "user: $(hi) 'there'<|end|>assistant: "
    assert tiny.tokenizer.decode(raw["prompt_ids"]) == "$(hi) 'there'"
    assert len(raw["ids"]) == 12
    assert raw["text"] == tiny.tokenizer.decode(raw["ids"])


def test_a_system_message_comes_first(command, tiny):
    ids = json_of(command, *GENERATE, "hi", "--system", "Be brief.")["prompt_ids"]
    assert tiny.tokenizer.decode(ids) == "system: Be brief.<|end|>user: hi<|end|>assistant: "


@pytest.mark.parametrize(
    "template",
    ["{{ messages[-1].content }}", "{{ raise_exception('no') if messages[1:] else 'hi' }}"],
)
def test_a_system_message_is_never_silently_dropped(small_project, template):
    small_project.edit("tokenizer_config.json", chat_template=template)
    with pytest.raises(UserError, match="system"):
        encode_prompt(Tokenizer(small_project.model), "hi", raw=False, system="hi")


def test_a_gguf_file_answers_as_its_folder_does(command, tiny):
    by_file = json_of(command, "generate", "--model", str(tiny.gguf("q8_0")), *GENERATE[3:], "hi")
    assert by_file["ids"] == json_of(command, *GENERATE, "hi")["ids"]


def test_text_streams_in_whole_characters_and_hides_the_end_token(tiny):
    pieces = []
    stream = TextStream(tiny.tokenizer, [5], pieces.append)
    for token in tiny.tokenizer.encode("é 日本<|end|>"):
        stream.add(token)
    stream.flush()
    assert pieces == ["é", " ", "日", "本"]


@pytest.mark.parametrize("key", ["hf_aB3dE5gH7jK9mN1pQ2sT4vW6yZ8bC0eF2h", "0123456789abcdef" * 2])
def test_a_key_that_comes_in_pieces_is_not_shown(capsys, key):
    show = _redacting_printer(sys.stdout)
    for piece in f"api_key = '{key}' 日本":
        show(piece)
    assert capsys.readouterr().out == "api_key = 'REDACTED' 日本"


def test_a_prompt_that_ends_in_byte_tokens_does_not_garble_what_follows():
    """SentencePiece models spell a rare character in bytes, and decode a run of those as one."""
    decoder = tokenizers.decoders.ByteFallback()
    tokenizer = SimpleNamespace(
        stop_ids=(), decode=lambda ids: decoder.decode([f"<0x{byte:02X}>" for byte in ids])
    )
    stream = TextStream(tokenizer, list("日本".encode()), lambda _: None)
    for byte in "語".encode():
        stream.add(byte)
    stream.flush()
    assert stream.text == "語"


def test_bench_times_128_and_64_tokens(command):
    result = json_of(command, "bench", "--model", "tiny", "--threads", "1")
    (prefill,), (decode,) = result["run"]["prefills"], result["run"]["decodes"]
    assert (prefill["tokens"], decode["tokens"], result["run"]["threads"]) == (128, 64, 1)
    assert (result["prefill_tok_s"], result["decode_tok_s"]) == (prefill["tok_s"], decode["tok_s"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate", "--model", "tiny"], "--prompt"),
        (["generate", "--prompt", "hi"], "--model"),
        ([*GENERATE, "hi", "--temperature", "warm"], "--temperature must be a number"),
        ([*GENERATE, "hi", "--quant", "q3"], "q8_0, q4_0"),
        ([*GENERATE, "caf\udce9"], "not valid UTF-8"),
        ([*GENERATE, "hi " * 400], "longer than the model's context"),
        ([*GENERATE, "hi", "--raw", "--system", "a"], "leave out --raw or --system"),
        ([*GENERATE, "hi", "--adapter", "."], "holds no adapter"),
        (["bench", "--model", "absent.gguf"], "there is no file"),
        (["bench", "--model", "./absent"], "neither a folder"),
        (["bench", "--model", "tiny", "--backend", "tpu"], "cpu, cuda, emulated"),
    ],
)
def test_mistakes_get_a_message(command, arguments, words):
    finished = command(*arguments)
    assert (finished.code, finished.out) == (1, "")
    assert words in finished.err
    assert "Traceback" not in finished.err
