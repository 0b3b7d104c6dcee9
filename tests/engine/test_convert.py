import json

import gguf
import numpy as np
import pytest
import tokenizers

from engine.support import logits_of, rewrite
from gpuready.base.errors import UserError
from gpuready.engine.architectures import Architecture, Unsupported
from gpuready.engine.checkpoint import read_checkpoint, write_checkpoint
from gpuready.engine.convert import convert
from gpuready.engine.llama_cpp import ignored_setting
from gpuready.engine.models import find_tokenizer, open_source
from gpuready.engine.tiny import DENSE, ROUTED, write_tiny
from gpuready.model.errors import Damaged
from gpuready.project import Project
from gpuready.regression.suite import SUITE


def change_weights(folder, change):
    tensors = {name: stored.load().copy() for name, stored in read_checkpoint(folder).items()}
    write_checkpoint(folder / "model.safetensors", change(tensors))


def fields_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE scaling 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE scaling 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"head_dim": 512}, "heads of size 512"),
    ],
)
def test_unsupported_settings_are_refused_by_name(change, words):
    with pytest.raises(Unsupported, match=words):
        Architecture(DENSE | change)


def test_both_spellings_of_the_rope_base_are_read():
    newer = {key: value for key, value in DENSE.items() if key != "rope_theta"}
    newer["rope_parameters"] = {"rope_type": "default", "rope_theta": DENSE["rope_theta"]}
    assert Architecture(newer).settings == Architecture(DENSE).settings


def test_a_config_that_lacks_a_size_names_it():
    with pytest.raises(Damaged, match="hidden_size = None"):
        Architecture(DENSE | {"hidden_size": None})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda t: t | {"score.weight": t["model.norm.weight"]}, Unsupported, "score.weight"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"] * np.nan}, Damaged, "NaN"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"] * 1e9}, Unsupported, "as Q8_0"),
        (lambda t: {k: v for k, v in t.items() if "lm_head" not in k}, Damaged, "lack lm_head"),
    ],
)
def test_bad_weights_leave_no_file(tmp_path, change, error, words):
    change_weights(write_tiny(tmp_path / "model", DENSE), change)
    (out := tmp_path / "out").mkdir()
    with pytest.raises(error, match=words):
        convert(tmp_path / "model", out / "m.gguf", "q8_0")
    assert not list(out.iterdir())


def test_a_head_that_differs_from_the_embeddings_it_is_tied_to_is_refused(tmp_path):
    write_tiny(tmp_path, DENSE)
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"tie_word_embeddings": True}))
    with pytest.raises(Unsupported, match="tie_word_embeddings"):
        convert(tmp_path, tmp_path / "m.gguf", "f32")
    change_weights(tmp_path, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    convert(tmp_path, tmp_path / "m.gguf", "f32")
    assert "output.weight" not in {t.name for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}


def test_granites_experts_are_found_under_their_newer_names(cpu, tiny, tmp_path):
    def rename(name):
        name = name.replace("router.layer", "router")
        name = name.replace("input_linear.weight", "experts.gate_up_proj")
        return name.replace("output_linear.weight", "experts.down_proj")

    change_weights(write_tiny(tmp_path), lambda tensors: {rename(k): v for k, v in tensors.items()})
    convert(tmp_path, tmp_path / "m.gguf", "f32")
    found, expected = (
        logits_of(cpu, "teacher", m, [1, 2]) for m in (tmp_path / "m.gguf", tiny.gguf("f32"))
    )
    assert np.array_equal(found, expected)


def test_bfloat16_is_read_exactly(tmp_path):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes.fromhex("c03f20c1")
    (tmp_path / "model.safetensors").write_bytes(content)
    assert read_checkpoint(tmp_path)["w"].load().tolist() == [1.5, -10]


def test_each_tensor_gets_its_type(tiny):
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tiny.gguf("q4_0", "f16")).tensors}
    names = ["output", "blk.0.attn_q", "blk.0.ffn_up_exps", "blk.0.ffn_gate_inp", "output_norm"]
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q4_0", "F16", "F32", "F32"]


def test_the_file_carries_what_llama_cpp_needs_to_tokenize(tiny):
    fields = fields_of(tiny.gguf("f32"))
    assert (fields["tokenizer.ggml.model"], fields["tokenizer.ggml.pre"]) == ("gpt2", "gpt-2")
    assert len(fields["tokenizer.ggml.tokens"]) == ROUTED["vocab_size"]
    assert fields["tokenizer.ggml.merges"] == ["Ġ t", "h e", "Ġt he"]
    types = fields["tokenizer.ggml.token_type"]
    assert [types[0], types[1], types[-1]] == [3, 1, 5]  # control, normal, unused
    assert fields["tokenizer.ggml.eos_token_id"] == 0
    assert fields["tokenizer.chat_template"] == tiny.tokenizer.template.source


# Each Split step of these models' own pre_tokenizer: its pattern, behavior and invert.
DEEPSEEK_V3 = [
    (r"\p{N}{1,3}", "isolated", False),
    ("[一-龥぀-ゟ゠-ヿ]+", "isolated", False),  # noqa: RUF001
    (
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}"
        "\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        "isolated",
        False,
    ),
]
PHI_4_MINI = [
    (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re"
        r"|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}"
        r"\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+",
        "removed",
        True,
    )
]


@pytest.mark.parametrize(("splits", "name"), [(DEEPSEEK_V3, "deepseek-v3"), (PHI_4_MINI, "gpt-4o")])
def test_real_splitting_rules_get_llama_cpps_own_names(tmp_path, splits, name):
    file, steps = str(write_tiny(tmp_path, DENSE) / "tokenizer.json"), tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer.from_file(file)
    tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), *how) for pattern, *how in splits]
        + [steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.save(file)
    assert convert(tmp_path, tmp_path / "m.gguf", "f32") is None
    fields = fields_of(tmp_path / "m.gguf")
    assert (fields["tokenizer.ggml.model"], fields["tokenizer.ggml.pre"]) == ("gpt2", name)


def test_llama_cpp_is_made_to_refuse_rules_that_it_has_no_name_for(tmp_path):
    file = str(write_tiny(tmp_path, DENSE) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(file)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Punctuation()
    tokenizer.save(file)
    assert "no name for" in convert(tmp_path, tmp_path / "m.gguf", "f32")
    assert fields_of(tmp_path / "m.gguf")["tokenizer.ggml.model"] == "only-gpuready-runs-this-file"


@pytest.mark.parametrize(
    ("change", "ignored"),
    [
        ({"model_type": "smollm3"}, None),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, "no_rope_layers"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": True}, None),
        ({"model_type": "qwen3_moe", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "gemma3_text", "head_dim": 256}, None),
        ({"model_type": "gemma3_text", "head_dim": 128}, "query_pre_attn_scalar"),
    ],
)
def test_settings_that_llama_cpp_ignores(change, ignored):
    assert ignored_setting(Architecture(DENSE | change)) == ignored


def test_a_sentencepiece_vocabulary_scores_tokens_by_merge_order(tmp_path):
    vocabulary = {token: i for i, token in enumerate(["<|end|>", "<0x0A>", "a", "b", "ba", "ab"])}
    model = tokenizers.models.BPE(vocabulary, [("a", "b"), ("b", "a")], byte_fallback=True)
    tokenizers.Tokenizer(model).save(str(write_tiny(tmp_path, DENSE) / "tokenizer.json"))
    convert(tmp_path, tmp_path / "m.gguf", "f32")
    fields = fields_of(tmp_path / "m.gguf")
    assert fields["tokenizer.ggml.model"] == "llama"
    assert not fields["tokenizer.ggml.add_space_prefix"]
    assert fields["tokenizer.ggml.token_type"][1] == gguf.TokenType.BYTE
    assert fields["tokenizer.ggml.scores"][5] > fields["tokenizer.ggml.scores"][4]


def test_a_token_past_the_vocabulary_is_refused_unless_it_is_gemmas_for_images(tmp_path):
    write_tiny(tmp_path, SUITE["gemma3_text"].config | {"vocab_size": DENSE["vocab_size"]})
    tokenizer = tokenizers.Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<last>", "<image_soft_token>"])
    tokenizer.save(file)
    convert(tmp_path, tmp_path / "a.gguf", "f32")
    tokenizer.add_special_tokens(["<mine>"])
    tokenizer.save(file)
    with pytest.raises(Unsupported, match="ids up to 262"):
        convert(tmp_path, tmp_path / "b.gguf", "f32")


def test_our_own_file_gives_its_tokenizer_back(project, tiny, tmp_path):
    tokenizer = find_tokenizer(project, str(tiny.gguf("f32")))
    assert tokenizer.encode("in the café") == tiny.tokenizer.encode("in the café")
    assert (tokenizer.stop_ids, tokenizer.special) == ({0}, tiny.tokenizer.special)
    assert tokenizer.template.source == tiny.tokenizer.template.source
    with pytest.raises(UserError, match="not written by gpuready"):
        find_tokenizer(project, str(rewrite(tiny.gguf("f32"), tmp_path / "foreign.gguf")))


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    folder, project = write_tiny(tmp_path / "tuned", DENSE), Project(tmp_path)
    first = open_source(project, "tuned").gguf("q8_0")
    written = first.stat().st_mtime_ns
    assert open_source(project, "tuned").gguf("q8_0").stat().st_mtime_ns == written
    change_weights(folder, lambda tensors: {name: -t for name, t in tensors.items()})
    (mine := first.with_name("q8_0-best.gguf")).touch()
    assert open_source(project, "tuned").gguf("q8_0") != first
    assert (first.exists(), mine.exists()) == (False, True)


def test_converting_replaces_no_file(tmp_path):
    (mine := tmp_path / "mine.gguf").write_bytes(b"mine")
    with pytest.raises(UserError, match="exists already"):
        convert(write_tiny(tmp_path, DENSE), mine, "f32")
    assert mine.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("sound", "bad"),
    [
        (b"general.file_type", b"general.\xff\xfe"),
        (b'"added_tokens"', b'"added\xff'),
        (b'"eos_token_id"', b'"eos\xc3('),
        (b'"eos_token_id"', b"]"),
        (b"tokenizer.huggingface.json", b"x"),
    ],
)
def test_bad_text_in_a_file_is_a_message(project, tiny, tmp_path, sound, bad):
    whole = tiny.gguf("q4_0").read_bytes()
    (file := tmp_path / "m.gguf").write_bytes(whole.replace(sound, bad + sound[len(bad) :], 1))
    with pytest.raises(Damaged, match=r"m\.gguf") as caught:
        find_tokenizer(project, str(file))
    assert caught.value.fix == "export it again"


def test_text_that_gguf_cannot_hold_is_a_message(tmp_path):
    settings = write_tiny(tmp_path, DENSE) / "tokenizer_config.json"
    settings.write_text(json.dumps({"chat_template": "\ud83d"}))
    with pytest.raises(UserError, match=r"surrogate|chat template"):
        convert(tmp_path, tmp_path / "m.gguf", "f32")


def test_a_file_that_is_still_being_written_does_not_make_a_new_model(project, tmp_path):
    before = open_source(project, str(write_tiny(tmp_path, DENSE))).gguf("f32")
    (tmp_path / ".config.json.123.partial").touch()
    assert open_source(project, str(tmp_path)).gguf("f32") == before
