"""An export is the model that was trained, and costs the user no file."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

from gpuready.engine.architectures import Unsupported
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import read_weights, weight_files
from standins.project import CHATML, SPECIAL, VOCABULARY, Project, chat, write_lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Saves the model in bf16, beside its config.json as it was, and adapters with random weights.
ADAPT = """
import json, pathlib, sys, peft, torch, transformers
from safetensors.torch import load_file, save_file
folder, adapters = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
torch.manual_seed(0)
if len(sys.argv) > 3:
    config = transformers.AutoConfig.for_model(**json.loads(sys.argv[3]))
    kind = "CausalLM" if config.get_text_config() is config else "ImageTextToText"
    auto = getattr(transformers, f"AutoModelFor{kind}")
    (folder / "model.safetensors").unlink()
    auto.from_config(config).bfloat16().save_pretrained(folder, max_shard_size="200KB")
else:
    tensors = {n: t.bfloat16() for n, t in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] = torch.full([64], 1.001)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
for name, options in adapters.items():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    except ValueError:
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder.parent / name)
"""
PACK = """
import pathlib, sys, torch
from safetensors.torch import load_file, save_file
folder = pathlib.Path(sys.argv[1])
tensors = {n: t.clone() for f in folder.glob("*.safetensors") for n, t in load_file(f).items()}
for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
    experts, inputs, outputs = tensors.pop(name).shape
    shape = experts, outputs, inputs // 32
    tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    tensors[f"{name}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
save_file(tensors, folder / "model.safetensors", {"format": "pt"})
"""
LOGITS = """
import sys
sys.path[:0] = sys.argv[3:]
import numpy, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
turns = [{"role": "user", "content": "Reverse these: " + "oak elm fir wren " * 40}]
ids = tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True)["input_ids"]
numpy.save(sys.argv[2], model(ids).logits.detach().numpy())
print(transformers.__version__)
"""
ENCODE = """
import sys, transformers
print(transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode(sys.argv[2]))
"""
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def adapt(project, warm_server, adapters, config=None):
    warm_server.run(
        ADAPT, project.model, *(json.dumps(value) for value in (adapters, config) if value)
    )


def read(path):
    return json.loads(path.read_bytes())


def tensors(folder):
    found = read_weights(weight_files(folder)).tensors
    return {name: (tensor.file, tensor.dtype, tensor.shape) for name, tensor in found.items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def export(gpuready):
    def run(*flags, code=0):
        result = gpuready("export", "--json", *flags)
        assert result.code == code, result.out + result.err
        return result.json

    return run


@pytest.fixture
def merging(warm_workers):
    """The flags for an adapter that peft alone has saved."""
    return "--python", warm_workers, "--chat-template", "base"


@pytest.fixture(scope="module")
def adapted_once(tmp_path_factory, warm_server):
    project = Project(tmp_path_factory.mktemp("adapted") / "project")
    project.edit("config.json", rope_theta=100_000, torch_dtype="bfloat16")
    project.edit("generation_config.json", eos_token_id=0, temperature=0.6)
    adapters = {
        "attention": ATTENTION,
        "embedding": {"target_modules": ["embed_tokens"]},
        "whole-head": ATTENTION | {"modules_to_save": ["lm_head"]},
    }
    adapt(project, warm_server, adapters)
    return project.root


@pytest.fixture
def adapted(adapted_once, tmp_path, monkeypatch):
    root = shutil.copytree(adapted_once, tmp_path / "project")
    monkeypatch.chdir(root)
    return root


def test_only_the_adapted_weights_differ_from_the_base(adapted, export, merging, gpuready):
    before = os.umask(0o027)
    try:
        made = export("--adapter", "attention", *merging, "--quant", "f32")
    finally:
        os.umask(before)
    base, folder = adapted / "model", adapted / made["folder"]
    assert (folder / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert read(folder / "generation_config.json") == {"eos_token_id": [0, 2], "temperature": 0.6}
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    assert tensors(folder) == tensors(base)
    old, new = ((place / "model.safetensors").read_bytes() for place in (base, folder))
    places = read_weights(weight_files(base)).tensors
    changed = {n for n, t in places.items() if old[t.start : t.end] != new[t.start : t.end]}
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "v_proj"}

    plain = export("--quant", "f32", "--out", "base.gguf")
    assert (made["error_share"] < 1e-2, plain["error_share"]) == (True, None)
    prompt = ("--prompt", "Reverse 1: oak", "--json")
    texts = [gpuready("generate", "--model", m["path"], *prompt).json["ids"] for m in (made, plain)]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("name", ["embedding", "whole-head"])
def test_an_adapter_on_one_of_two_tied_layers_unties_them(adapted, export, merging, name):
    made = export("--adapter", name, *merging, "--dtype", "float32")
    folder = adapted / made["folder"]
    assert made["error_share"] < 1e-4
    changes = {"tie_word_embeddings": False, "torch_dtype": "float32"}
    assert read(folder / "config.json") == read(adapted / "model/config.json") | changes
    assert tensors(folder)["lm_head.weight"][1:] == ("F32", (VOCABULARY, 64))


def weaken(adapter, alpha):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(read(file) | {"lora_alpha": alpha}))


@pytest.mark.parametrize(
    ("alpha", "dtype", "stored"), [(0.04, "float16", "F16"), (0.0004, "float32", "F32")]
)
def test_an_adapter_that_rounding_would_lose_gets_a_finer_type(
    adapted, export, merging, alpha, dtype, stored
):
    weaken(adapted / "attention", alpha)
    folder = adapted / export("--adapter", "attention", *merging)["folder"]
    assert tensors(folder)["model.layers.0.self_attn.q_proj.weight"][1] == stored
    assert read(folder / "config.json")["torch_dtype"] == dtype


def test_it_is_lost_only_when_the_user_says_so(adapted, export, merging, monkeypatch):
    weaken(adapted / "attention", 0.0004)
    monkeypatch.setattr("gpuready.training.export._USABLE_MEMORY", 0)
    flags = ("--adapter", "attention", *merging)
    assert "--dtype float16" in export(*flags, code=1)["fix"]
    assert export(*flags, "--dtype", "float16")["folder"]


def test_transformers_splits_the_exports_text_as_training_did(tuning, warm_server):
    """GPT2Tokenizer has rules of its own, which lack this file's rule for digits."""
    backend = Tokenizer(tuning.model).backend
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.save(str(tuning.model / "tokenizer.json"))
    tuning.edit("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    text = "red" + " " * 3 + "1"
    trained = backend.encode(text).ids
    assert json.loads(warm_server.run(ENCODE, tuning.model, text)) != trained
    adapter = tuning.run("train", "--max-steps", "3")["adapter"]
    folder = tuning.run("export", "--adapter", adapter)["folder"]
    assert json.loads(warm_server.run(ENCODE, folder, text)) == trained


def test_an_adapter_that_does_not_fit_is_not_silently_dropped(adapted, export, merging):
    file = adapted / "attention/adapter_model.safetensors"
    file.write_bytes(file.read_bytes().replace(b".layers.", b".blocks."))
    error = export("--adapter", "attention", *merging, code=1)["error"]
    assert "missing adapter keys" in error
    assert not (adapted / "outputs/run/export").exists()


def test_a_type_that_changes_the_logits_is_refused(adapted, export, merging):
    file, large = adapted / "model/model.safetensors", np.float32(1e6).tobytes()
    file.write_bytes(file.read_bytes().replace(np.float32(1.001).tobytes() * 64, large * 64))
    flags = ("--adapter", "attention", *merging, "--dtype", "float16")
    assert "from base plus adapter" in export(*flags, "--model", "model", code=1)["error"]
    assert not (adapted / "outputs/run/export").exists()


TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 2,
}  # fmt: skip
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 28}
FAMILIES = {
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION | {"num_attention_heads": 2, "patch_size": 14},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "num_attention_heads": 2},
    },
    "qwen3_5": {
        "text_config": TEXT | {"head_dim": 256, "layer_types": ["full_attention"] * 2},
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64},
    },
    "mixtral": TEXT,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_wrappers_and_experts_keep_every_tensor(
    small_project, export, merging, warm_server, family
):
    config = {"model_type": family, **FAMILIES[family]}
    adapt(small_project, warm_server, {"adapter": {"target_modules": "all-linear"}}, config)
    made = export("--adapter", "adapter", *merging)
    assert tensors(small_project.root / made["folder"]) == tensors(small_project.model)
    assert made["error_share"] < 2e-2


@pytest.mark.slow
def test_packed_experts_are_unpacked(small_project, export, merging, warm_server):
    config = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **TEXT}
    adapt(small_project, warm_server, {"adapter": ATTENTION}, config)
    warm_server.run(PACK, small_project.model)
    small_project.edit("config.json", quantization_config={"quant_method": "mxfp4"})
    folder = small_project.root / export("--adapter", "adapter", *merging)["folder"]
    assert "quantization_config" not in read(folder / "config.json")
    assert tensors(folder)["model.layers.0.mlp.experts.down_proj"][1:] == ("BF16", (4, 64, 64))


@pytest.mark.slow
def test_transformers_4_and_5_read_the_same_model(tuning, tmp_path):
    older = tmp_path / "older"
    pins = ("transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*")
    pip = [sys.executable, "-m", "pip", "--python", tuning.python, "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", "--target", older, *pins], check=True)
    write_lines(tuning.eval, map(chat, range(100, 102)))
    tuning.set(
        model={"base_model": SMOL},
        quantization={"load_in_4bit": False},
        training={"learning_rate": 1e-3, "per_device_train_batch_size": 1},
    )
    adapter = tuning.run("train", "--max-steps", "3")["adapter"]
    folder = tuning.run("export", "--adapter", adapter)["folder"]
    logits = {}
    for path in ([older], []):
        command = [tuning.python, "-c", LOGITS, folder, tmp_path / "logits.npy", *path]
        version = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        logits[version[0]] = np.load(tmp_path / "logits.npy")
    error = np.linalg.norm(logits["4"] - logits["5"]) / np.linalg.norm(logits["5"])
    print(f"4.57 is {error:.1e} from 5")
    assert error < 1e-5


def test_the_recipes_template_outranks_every_other(small_project, export):
    (small_project.root / "mine.jinja").write_text(f"{SPECIAL[0]}{CHATML}")
    (small_project.model / "chat_template.jinja").write_text(CHATML)
    small_project.set(model={"chat_template": "mine.jinja"})
    folder = small_project.root / export()["folder"]
    assert (folder / "chat_template.jinja").read_text() == f"{SPECIAL[0]}{CHATML}"
    assert read(folder / "tokenizer_config.json")["chat_template"] == f"{SPECIAL[0]}{CHATML}"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (("--out", "training"), "did not write"),
        (("--out", "train.jsonl"), "did not write"),
        (("--out", "mine.gguf"), "mine.gguf is not a file that we wrote"),
        (("--out", "model"), "the base model itself"),
        (("--adapter", "model"), "holds no adapter"),
        (("--dtype", "float32"), "is for merged weights"),
    ],
)
def test_it_overwrites_nothing_of_the_users(small_project, export, flags, error):
    (small_project.root / "mine.gguf").write_text("mine")
    before = contents(small_project.root)
    assert error in export(*flags, code=1)["error"]
    after = contents(small_project.root)
    assert {path: data for path, data in after.items() if ".gpuready" not in path.parts} == before


def test_exporting_again_replaces_only_our_own_files(small_project, export):
    folder = small_project.root / export("--quant", "f32")["folder"]
    (folder / "Modelfile").write_text("mine")
    export("--quant", "q8_0")
    assert (folder / "Modelfile").read_text() == "mine"
    sizes = {
        os.path.getsize(export("--out", "a.gguf", "--quant", q)["path"]) for q in ("f32", "f16")
    }
    assert len(sizes) == 2


@pytest.mark.parametrize("has_source", [True, False], ids=["now", "as released"])
def test_another_quantization_keeps_the_first_until_the_model_changes(
    small_project, export, gpuready, has_source
):
    folder = small_project.root / export("--quant", "f32")["folder"]
    first = (folder / "model-f32.gguf").read_bytes()
    if not has_source:
        record = read(folder / "export.json")
        del record["source"]
        (folder / "export.json").write_text(json.dumps(record))
    export("--quant", "q8_0")
    export("--quant", "f16")
    assert (folder / "model-f32.gguf").read_bytes() == first
    (folder / "model-f16.gguf").write_text("mine")
    small_project.set(model={"chat_template": "zephyr"})
    said = gpuready("export", "--quant", "q8_0").err
    assert {path.name for path in folder.glob("*.gguf")} == {"model-q8_0.gguf", "model-f16.gguf"}
    assert re.search("Removed .*model-f32.gguf, which was of the earlier model", said)
    assert re.search("warning: .*model-f16.gguf is of the earlier model", said)


def test_the_gguf_file_of_another_adapter_does_not_stay(adapted, export, merging):
    folder = adapted / export("--adapter", "attention", *merging, "--quant", "f16")["folder"]
    export("--adapter", "attention", *merging, "--dtype", "float32")
    assert len(list(folder.glob("*.gguf"))) == 2
    export("--adapter", "embedding", *merging)
    assert [path.name for path in folder.glob("*.gguf")] == ["model-q8_0.gguf"]


def test_an_export_without_hashes_is_moved_aside_whatever_its_dates(small_project, export):
    folder = small_project.root / export("--out", "out")["folder"]
    (folder / "config.json").write_text("edited")
    (folder / "export.json").write_text(json.dumps(read(folder / "export.json") | {"sha256": None}))
    before = {path.name: data for path, data in contents(folder).items()}
    export("--out", "out")
    aside = contents(small_project.root / "out-previous-1")
    assert {path.name: data for path, data in aside.items()} == before


def test_a_file_of_ours_that_the_user_edited_is_theirs(small_project, export):
    file = small_project.root / export()["folder"] / "tokenizer_config.json"
    file.write_text('{"padding_side": "left"}')
    assert "has changed since we wrote it" in export(code=1)["error"]
    assert read(file) == {"padding_side": "left"}


def test_a_failed_export_leaves_the_earlier_one_as_it_was(small_project, export, monkeypatch):
    folder = small_project.root / "a"
    export("--out", "a.gguf")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)

    def refuse(*_):
        raise Unsupported("this", "another")

    monkeypatch.setattr("gpuready.training.export.convert", refuse)
    export("--out", "a.gguf", code=1)
    assert (contents(folder), (small_project.root / "a.gguf").exists()) == (before, True)


def test_what_a_killed_export_left_is_cleared(small_project, export):
    write_lines(small_project.root / "out/.gpuready-partial/model.safetensors", ["cut short"])
    export("--out", "out")
    assert not (small_project.root / "out/.gpuready-partial").exists()
