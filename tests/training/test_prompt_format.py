"""An adapter is served with the base and the prompt format that it was trained with."""

import json
import shutil
import zipfile

import pytest
import yaml
from tokenizers import AddedToken

from gpuready.base.errors import UserError
from gpuready.facts import Facts, Options
from gpuready.model.files import open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.folder import RunFolder
from gpuready.project import Project as Found
from gpuready.training import export_files
from gpuready.training.adapter import describing_files
from gpuready.training.prompt_format import PromptFormat
from gpuready.training.train import train
from gpuready.training.tuned import open_tuned
from gpuready.workflow.start import judged_run
from standins.project import CHATML, SPECIAL, VOCABULARY, Project, turns
from standins.trainers import SETTINGS
from standins.wheels import wheel

MINE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
AS_MINE = "[user]Hi<|im_end|>"
AS_BASE = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
# Model-written, in the manner of LLaMA-Factory's.
FACTORY = """
register_template(
    name="asking",
    format_user=StringFormatter(slots=["Q: {{content}}\\nA:"]),
    format_system=StringFormatter(slots=["{{content}}\\n"]),
    format_prefix=EmptyFormatter(slots=[{"bos_token"}]),
    default_system="Be brief.",
    template_class=ReasoningTemplate,
)
"""
PADDED = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model")
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.add_tokens([f"<{n}>" for n in range(100)])
model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
peft.get_peft_model(model, config).save_pretrained("theirs", save_embedding_layers=True)
tokenizer.save_pretrained("theirs")
print(model.config.vocab_size, len(tokenizer))
"""


def bare_adapter(folder, base="model"):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    header = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(4)
    (folder / "adapter_model.safetensors").write_bytes(content)
    return folder


@pytest.fixture
def adapter(small_project):
    return bare_adapter(small_project.root / "run/adapter")


@pytest.fixture
def served(small_project, adapter, tmp_path):
    """The tokenizer that an export of the adapter would have."""

    def tokenizer(config=None, **flags):
        if config:
            (small_project.root / "run.yaml").write_text(yaml.safe_dump(config))
        tuned = open_tuned(Found.find(config and "run.yaml"), adapter, **flags)
        shutil.rmtree(out := tmp_path / "served", ignore_errors=True)
        out.mkdir()
        export_files.copy_files(tuned.base, out)
        export_files.set_format(out, tuned.form)
        return Tokenizer(out)

    return tokenizer


def prompt(tokenizer):
    return tokenizer.template.render(turns("Hi"), add_generation_prompt=True)


def save_tokenizer(project, folder, template=None, made_by=None):
    for name in TOKENIZER:
        shutil.copy(project.model / name, folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    if made_by:
        with zipfile.ZipFile(folder / "training_args.bin", "w") as file:
            file.writestr("data.pkl", b"\x80\x02c" + made_by.encode() + b"\nArguments\n")


def test_a_copy_of_an_adapter_or_a_checkpoint_exports_as_it_was_trained(
    small_project, warm_workers, gpuready, tmp_path, monkeypatch
):
    (small_project.root / "mine.jinja").write_text(MINE)
    small_project.set(
        model={"chat_template": "mine.jinja", "eos_token": "<end>", "special_tokens": ["<end>"]},
        training={"max_steps": 2},
    )
    train(judged_run(facts := Facts(Found.find(), Options(python=str(warm_workers), device="cpu"))))
    end = facts.trainer.tokenizer.id_of("eos_token")
    laptop = Project(tmp_path / "laptop")
    laptop.set(model={"chat_template": "zephyr"})
    for name in ("adapter", "checkpoint-2"):
        shutil.copytree(small_project.root / "outputs/run" / name, laptop.root / name)
    monkeypatch.chdir(laptop.root)
    shutil.rmtree(small_project.root)
    for name in ("adapter", "checkpoint-2"):
        result = gpuready("export", "--adapter", name, "--python", warm_workers, "--out", "out")
        assert result.code == 0, result.err
        tokenizer = Tokenizer(laptop.root / "out")
        assert prompt(tokenizer) == "[user]Hi<end>"
        assert tokenizer.encode("<end>") == [end]
        assert end in tokenizer.stop_ids


@pytest.fixture
def recorded(small_project, adapter):
    base = open_model(Found.find(), "model")
    files = describing_files(base, PromptFormat(MINE, SPECIAL[2]), in_4_bits=False)
    for name, text in files.items():
        (adapter / name).write_text(text)


def test_another_model_of_the_same_name_is_not_taken_for_the_base(
    small_project, recorded, served, capfd
):
    shutil.copytree(small_project.model, small_project.root / "moved")
    weights = small_project.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-256] + bytes(256))
    with pytest.raises(UserError, match="holds other weights"):
        served()
    assert prompt(served(model="moved")) == AS_MINE
    assert "warning" not in capfd.readouterr().err
    served(model="model")
    assert "not those that this adapter was trained on" in capfd.readouterr().err


def test_a_base_from_the_hub_is_opened_at_its_commit(adapter, recorded, served, monkeypatch):
    file, asked = adapter / "gpuready.json", []
    changes = {"base_model": "org/model", "base_commit": "c0ffee", "base_sample": "other"}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    monkeypatch.setattr(
        "gpuready.training.tuned.open_model",
        lambda p, name, revision=None: asked.append((name, revision)) or open_model(p, "model"),
    )
    served()
    assert asked[-1] == ("org/model", "c0ffee")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("chat_template.jinja", None, "has lost its chat_template.jinja"),
        ("gpuready.json", '{"version": 1}', "is damaged"),
        ("gpuready.json", '{"version": 2}', "newer gpuready"),
    ],
)
def test_a_damaged_record_is_not_passed_over(adapter, recorded, served, name, content, words):
    (adapter / name).write_text(content) if content else (adapter / name).unlink()
    with pytest.raises(UserError, match=words):
        served()


def test_a_released_adapter_has_the_format_of_its_run_whatever_the_recipe_says_now(
    small_project, adapter, served
):
    (file := small_project.root / "mine.jinja").write_text(MINE)
    identity = {"model.chat_template": "mine.jinja", "model.eos_token": SPECIAL[0]}
    identity["the tokenizer"] = Tokenizer(small_project.model, file, SPECIAL[0]).fingerprint
    RunFolder(adapter.parent).write("run", {"identity": identity})
    tokenizer = served()
    assert prompt(tokenizer) == "[user]Hi<|endoftext|>"
    assert tokenizer.special["eos_token"] == SPECIAL[0]
    stops = json.loads((tokenizer.folder / "generation_config.json").read_text())["eos_token_id"]
    assert stops == [2, 0]
    file.write_text(CHATML)
    with pytest.raises(UserError, match="or the tokenizer has changed"):
        served()


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("base", AS_BASE),
        ("recipe", AS_MINE),
        ("mine.jinja", AS_MINE),
        ("model", AS_BASE),
        ("zephyr", "<|user|>\nHi<|im_end|>\n<|assistant|>\n"),
    ],
)
def test_an_unknown_format_is_asked_for(small_project, served, choice, expected):
    (small_project.root / "mine.jinja").write_text(MINE)
    small_project.set(model={"chat_template": "mine.jinja"})
    with pytest.raises(UserError, match="is unknown") as raised:
        served()
    assert "--chat-template" in raised.value.fix
    assert prompt(served(chat_template=choice)) == expected


def test_generation_stops_at_the_token_that_ends_an_answer(small_project, served):
    (small_project.root / "mine.jinja").write_text(MINE.replace("{{ eos_token }}", SPECIAL[0]))
    assert served(chat_template="mine.jinja").stop_ids == {0, 2}


@pytest.mark.parametrize(
    ("made_by", "template", "expected"),
    [
        ("trl.trainer.sft_config", None, AS_BASE),
        ("trl.trainer.sft_config", MINE, AS_MINE),
        (None, MINE, AS_MINE),
        (None, None, None),
        ("llamafactory.hparams.training_args", None, None),
        ("llamafactory.hparams.training_args", MINE, None),
        ("axolotl.core.training_args", MINE, None),
    ],
)
def test_a_saved_tokenizer_is_believed_only_if_its_template_was_used(
    small_project, adapter, served, made_by, template, expected
):
    save_tokenizer(small_project, adapter, template, made_by)
    if expected:
        assert prompt(served()) == expected
    else:
        with pytest.raises(UserError, match="need not have used"):
            served()


def dataset(**entry):
    return {"datasets": [{"path": "train.jsonl", "type": "chat_template"} | entry]}


@pytest.mark.parametrize(
    ("trainer", "changes", "expected"),
    [
        ("trl", {}, AS_BASE),
        ("trl", {"chat_template_path": "mine.jinja"}, AS_MINE),
        ("axolotl", {}, AS_BASE),
        ("axolotl", {"chat_template": "jinja", "chat_template_jinja": "mine.jinja"}, AS_MINE),
        ("axolotl", dataset(chat_template="jinja", chat_template_jinja=MINE), AS_MINE),
        ("axolotl", dataset(type="alpaca"), "request.\n\n### Instruction:\nHi\n\n### Response:\n"),
        ("llamafactory", {"template": None}, AS_BASE),
        ("llamafactory", {"template": "asking"}, "<|endoftext|>Be brief.\nQ: Hi\nA:"),
        ("llamafactory", {"template": "asking", "default_system": ""}, "<|endoftext|>Q: Hi\nA:"),
        ("llamafactory", {"template": "asking", "enable_thinking": False}, "\n</think>\n\n"),
    ],
)
def test_another_trainers_config_gives_the_format(
    small_project, served, environment, trainer, changes, expected
):
    (small_project.root / "mine.jinja").write_text(MINE)
    environment.install(wheel("llamafactory", "0.9.5", {"llamafactory/data/template.py": FACTORY}))
    tokenizer = served(SETTINGS[trainer] | changes, python=str(environment.python))
    assert prompt(tokenizer).endswith(expected)


@pytest.mark.parametrize(
    ("trainer", "changes", "words"),
    [
        ("llamafactory", {}, "template chatml, which this Python does not have"),
        ("axolotl", {"chat_template": "gemma"}, "template gemma, which this Python does not have"),
        ("axolotl", dataset(type="oasst"), "a format of its own"),
        ("axolotl", {"datasets": [{"type": "alpaca"}, {"type": "chat_template"}]}, "different"),
        ("axolotl", {"tokens": ["<a>"]}, "has no tokenizer.json"),
        ("trl", {"chat_template_path": "org/model"}, "not a file here"),
    ],
)
def test_a_config_that_does_not_settle_it_stops_the_export(
    served, environment, trainer, changes, words
):
    with pytest.raises(UserError, match=words):
        served(SETTINGS[trainer] | changes, python=str(environment.python))


def test_axolotls_model_card_holds_its_config(small_project, adapter, served):
    save_tokenizer(small_project, adapter, MINE, "axolotl.core.training_args")
    config = yaml.safe_dump(dataset(type="alpaca"))
    card = f"<details><summary>See axolotl config</summary>\n\n```yaml\n{config}\n```\n</details>"
    (adapter / "README.md").write_text(card)
    assert "### Instruction:" in prompt(served())


def test_an_ordinary_token_that_was_added_stays_ordinary(small_project, adapter, served):
    save_tokenizer(small_project, adapter, MINE)
    backend = Tokenizer(adapter).backend
    backend.add_tokens([AddedToken("<think>", special=False)])
    backend.save(str(adapter / "tokenizer.json"))
    number = backend.token_to_id("<think>")
    assert served().decode([number], skip_special_tokens=True) == "<think>"


def test_an_embedding_that_another_trainer_padded_is_merged(
    small_project, warm_workers, warm_server, gpuready
):
    rows, tokens = map(int, warm_server.run(PADDED).split())
    assert VOCABULARY < tokens < rows
    flags = ("--chat-template", "base", "--python", warm_workers, "--out", "out")
    result = gpuready("export", "--adapter", "theirs", *flags)
    assert result.code == 0, result.err
    assert json.loads((small_project.root / "out/config.json").read_text())["vocab_size"] == rows
    assert Tokenizer(small_project.root / "out").encode("<99>") == [tokens - 1]
