"""The engine under the sanitizers: whatever it is given, a result or one message and exit 1."""

import random
import struct

import gguf
import numpy as np
import pytest

from engine.support import rewrite
from gpuready.base import process
from gpuready.engine.bench import random_ids
from gpuready.engine.build import build
from gpuready.engine.convert import convert
from gpuready.engine.models import open_tiny
from gpuready.engine.runner import Engine, EngineFailed
from gpuready.engine.tiny import ROUTED, write_tiny
from gpuready.regression.fixtures import open_suite
from gpuready.regression.suite import SUITE

FUZZ_CASES = 300
SMALL = ROUTED | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def sanitized_build(project, sanitizers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANITIZE", sanitizers)
        patch.setenv("CFLAGS", "-Og -g1 -w")  # quick to compile, but it gives false warnings
        return Engine(build(project).path, timeout=120)


@pytest.fixture(scope="module")
def engine(project):
    return sanitized_build(project, "address,undefined,float-cast-overflow")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("small"), SMALL)
    convert(folder, folder / "whole.gguf", "q4_0")
    return rewrite(folder / "whole.gguf", folder / "model.gguf")  # leaves the vocabulary out


def refusal(engine, model, ids=(1, 2), mode="teacher", **options):
    finished = engine.run(mode, model, ids, options).finished
    assert finished.returncode == 1, finished.stderr
    assert finished.stderr.startswith("gpuready-engine: "), finished.stderr
    assert finished.stderr.count("\n") == 1, finished.stderr
    return finished.stderr


def test_good_input_runs_clean(engine, tiny):
    ids = random_ids(260, ROUTED["vocab_size"])
    for kernels in engine.kernel_sets():
        finished = process.run([engine.path.with_name("check-kernels"), "cpu", kernels])
        assert (finished.returncode, finished.stderr) == (0, "")
    for mode, options in {
        "teacher": {"threads": 3},
        "replay": {"prompt_length": 257, "repeat": 2, "expert_slots": 1},
        "generate": {"tokens": 9, "temperature": 1, "top_p": 0.9, "expert_slots": 3},
    }.items():
        finished = engine.run(mode, tiny.gguf("q4_0"), ids, options, logits=True).finished
        assert (finished.returncode, finished.stderr) == (0, "")


def test_the_threads_do_not_race(project, tiny):
    engine = sanitized_build(project, "thread")
    options = {"threads": 4, "expert_slots": 2, "prompt_length": 50, "repeat": 3}
    finished = engine.run("replay", tiny.gguf("q8_0"), random_ids(90, 200), options).finished
    if "unexpected memory mapping" in finished.stderr:
        pytest.skip("this compiler's ThreadSanitizer does not run on this kernel")
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, 261], "token id at position 1 must be a number from 0 to 260, not '261'"),
        ([-1], "not '-1'"),
        ([10**30], "position 0"),
        ([1.5], "whole number"),
        (["seven"], "not 'seven'"),
        (["nan"], "not 'nan'"),
        ([], "no token ids"),
        ([1] * 513, "longer than the model's context of 512"),
    ],
)
def test_bad_ids(engine, model, ids, words):
    assert words in refusal(engine, model, ids)


@pytest.mark.parametrize(
    ("mode", "options", "words"),
    [
        ("train", {}, "not 'train'"),
        ("teacher", {"tokens": 3}, "--tokens is not an option of teacher"),
        ("teacher", {"threads": 0}, "--threads must be"),
        ("teacher", {"kernels": "mmx"}, "not 'mmx'"),
        ("teacher", {"backend": "tpu"}, "not 'tpu'"),
        ("teacher", {"logits": "absent/out.npy"}, "cannot write the logits"),
        ("teacher", {"logits": "."}, "not a regular file"),
        ("teacher", {"expert_slots": 1, "expert_mb": 1}, "not both"),
        ("replay", {"prompt_length": 3}, "only 2 ids"),
        ("generate", {"temperature": -1}, "--temperature must be"),
        ("generate", {"top_p": 0}, "--top-p must be"),
        ("generate", {"stop": [1] * 17}, "16 times at most"),
    ],
)
def test_bad_options(engine, model, mode, options, words):
    assert words in refusal(engine, model, mode=mode, **options)


def floats(*shape):
    return np.ones(shape, np.float32)


Q5_1 = (np.zeros((32, 24), np.uint8), gguf.GGMLQuantizationType.Q5_1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "gemma2"}, "architecture 'gemma2' is unsupported"),
        ({"settings": {"rope.scaling.type": "yarn"}}, "RoPE scaling 'yarn' is unsupported"),
        ({"settings": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping is unsupported"),
        ({"settings": {"rope.dimension_count": 4}}, "rope.dimension_count = 4 is unsupported"),
        ({"settings": {"expert_shared_feed_forward_length": 8}}, "shared_feed_forward_length = 8"),
        ({"settings": {"attention.head_count": [4, 4]}}, "unless it is one number"),
        ({"settings": {"attention.head_count_kv": 3}}, "over 3 key heads"),
        ({"settings": {"expert_used_count": 9}}, "expert_used_count = 9"),
        ({"settings": {"block_count": None}}, "lacks the setting granitemoe.block_count"),
        ({"settings": {"block_count": 2}}, "lacks the tensor blk.1.attn_norm.weight"),
        ({"settings": {"embedding_length": 1 << 30}}, "settings call for 1073741824"),
        ({"tensors": {"blk.0.attn_q.weight": Q5_1}}, "attn_q.weight has the unsupported type Q5_1"),
        ({"tensors": {"blk.0.ffn_up.bias": floats(32)}}, "blk.0.ffn_up.bias is unsupported"),
        ({"tensors": {"blk.0.attn_k.weight": floats(15, 32)}}, "is 32 x 15 x 1"),
        ({"tensors": {"blk.0.ffn_up_exps.weight": floats(8, 32, 32)}}, "ffn_up in F32"),
        ({"tensors": {"output_norm.weight": None}}, "lacks the tensor output_norm.weight"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(engine, model, tmp_path, changes, words):
    assert words in refusal(engine, rewrite(model, tmp_path / "changed.gguf", **changes))


def test_a_nan_stops_generation_and_leaves_no_logits(engine, model, tmp_path):
    broken = {"blk.0.attn_norm.weight": floats(32) * np.nan}
    file = rewrite(model, tmp_path / "nan.gguf", tensors=broken)
    assert "nan" in refusal(engine, file, mode="generate", logits=str(tmp_path / "out.npy"))
    assert list(tmp_path.iterdir()) == [file]


def test_logits_replace_only_logits(engine, model, tmp_path):
    command = [engine.path, "teacher", "--model", model, "--logits", file := tmp_path / "out"]
    assert [process.run(command, stdin="1").returncode for _ in "ab"] == [0, 0]
    file.write_text("my notes")
    assert "not a .npy file" in process.run(command, stdin="1").stderr
    assert file.read_text() == "my notes"


def test_an_error_keeps_its_cause_apart_from_its_remedy(engine, tmp_path):
    (folder := tmp_path / 'a; "b"\\').mkdir()
    error = EngineFailed.of(engine.run("teacher", folder, [1]).finished)
    assert error.message == f"the model {folder} is not a regular file"
    assert error.fix == "give a .gguf file"


def test_ids_from_a_file(engine, model, tmp_path):
    options = {"ids": str(file := tmp_path / "ids")}
    assert "cannot open the token ids" in engine.run("teacher", model, [], options).finished.stderr
    file.write_text("1 2\n\t3\n")
    assert engine.run("teacher", model, [], options).checked().run.prefills[0].tokens == 3


def test_what_is_no_model(engine, tmp_path):
    assert "No such file" in refusal(engine, tmp_path / "absent.gguf")
    assert "not a regular file" in refusal(engine, tmp_path)
    (file := tmp_path / "model.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    assert "not a GGUF file" in refusal(engine, file)
    file.write_bytes(b"GGUF" + struct.pack("<IQQ", 9, 0, 0))
    assert "GGUF version 9" in refusal(engine, file)


def test_sizes_that_overflow(engine, tmp_path):
    tensor = struct.pack("<Q1sI4QIQ", 1, b"t", 4, *[1 << 22] * 4, 0, 0)
    (file := tmp_path / "huge.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + tensor)
    assert "size overflows" in refusal(engine, file)
    file.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1 << 62, 0))
    assert "too many entries" in refusal(engine, file)


def test_truncation_anywhere(engine, model, tmp_path):
    whole, file = model.with_name("whole.gguf").read_bytes(), tmp_path / "cut.gguf"
    for length in [0, 3, 23, *range(100, len(whole), len(whole) // 40), len(whole) - 33]:
        file.write_bytes(whole[:length])
        assert "truncated or corrupt" in refusal(engine, file), length


def test_every_family_runs_clean(project, engine):
    for fixture in open_suite(project):
        options = {"prompt_length": 34, "expert_slots": 2}
        finished = engine.run("replay", fixture.model, fixture.ids[:40], options).finished
        assert (finished.returncode, finished.stderr) == (0, ""), fixture.name


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_fuzzed_headers(project, engine, model, tmp_path, family):
    if family != "granitemoe":
        model = open_tiny(project, f"tiny {family}", SUITE[family].config).gguf("q8_0")
    whole, header = model.read_bytes(), gguf.GGUFReader(model).data_offset
    extremes = [0, 1, 2, 31, 0x7F, 0xFF, 1 << 22, (1 << 31) - 1, 1 << 31, 0x7FC00000, (1 << 64) - 1]
    generator, file, codes = random.Random(0), tmp_path / "fuzzed.gguf", set()
    for case in range(FUZZ_CASES):
        content = bytearray(whole)
        for _ in range(generator.randint(1, 2)):
            at, width = generator.randrange(header), generator.choice([1, 1, 4, 8])
            value = generator.choice([*extremes, content[at] + 1, generator.getrandbits(64)])
            content[at : at + width] = value.to_bytes(8, "little")[:width]
        file.write_bytes(content)
        finished = engine.run("generate", file, [1, 2], {"tokens": 2, "threads": 1}).finished
        one_message = finished.stderr.startswith("gpuready-engine: ") * finished.stderr.count("\n")
        assert (finished.returncode, one_message) in ((0, 0), (1, 1)), (case, finished.stderr)
        codes.add(finished.returncode)
    assert codes == {0, 1}
