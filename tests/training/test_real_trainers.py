"""Adapters that the real trainers made are exported with the prompt that they trained on."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gpuready.model.template import ChatTemplate
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.training.other_trainers import OtherRun, UnknownFormat
from standins.project import turns, write_lines
from standins.trainers import TrainerProject

pytestmark = pytest.mark.slow

CHATS = [turns("Hi"), [{"role": "system", "content": "S"}, *turns("Hi")], turns("a", "b", "Hi")]
FACTORY_PROMPTS = """
import copy, json, sys, transformers
from llamafactory.data.template import TEMPLATES
chats, found = json.loads(sys.argv[1]), {}
for name, template in TEMPLATES.items():
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    template.fix_special_tokens(tokenizer)
    def prompt(chat):
        system = chat[0]["content"] if chat[0]["role"] == "system" else None
        turns = [*chat[bool(system):], {"role": "assistant", "content": ""}]
        return tokenizer.decode(template.encode_oneturn(tokenizer, turns, system)[0])
    try:
        found[name] = list(map(prompt, chats))
    except (TypeError, OverflowError):  # it needs a token that this tokenizer lacks
        pass
json.dump(found, open("prompts.json", "w"))
"""
MINE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
RUNS = {
    "trl": (
        ["trl.scripts.sft", "--config"],
        {"chat_template_path": "mine.jinja", "use_cpu": True, "report_to": "none"},
        "[user]Hi<|im_end|>",
    ),
    "llamafactory": (
        ["llamafactory.cli", "train"],
        {"template": "gemma", "use_cpu": True, "report_to": "none", "resize_vocab": True},
        "<|endoftext|><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
    ),
    "axolotl": (
        ["axolotl.cli.train"],
        {"datasets": [{"path": "alpaca.jsonl", "type": "alpaca"}], "chat_template": "chatml"},
        "completes the request.\n\n### Instruction:\nHi\n\n### Response:\n",
    ),
}


@pytest.fixture
def trainer_python(torch_python):
    def python(name):
        installed = Path(__file__).parents[2] / ".nox/trainers" / name / "bin/python"
        found = Path(os.environ.get(f"GPUREADY_TEST_{name.upper()}_PYTHON", installed))
        if name != "trl" and not found.exists():
            pytest.skip(f"{name} is not installed; the slow tests of tests/trainers install it")
        return torch_python if name == "trl" else found

    return python


@pytest.fixture
def config(small_project, gpuready):
    return lambda name, **changes: TrainerProject(small_project, gpuready, None, name, changes)


def test_each_of_llamafactorys_templates_gives_its_own_prompt(config, trainer_python):
    project, python = config("llamafactory"), trainer_python("llamafactory")
    subprocess.run([python, "-c", FACTORY_PROMPTS, json.dumps(CHATS)], check=True)
    base, ours = Tokenizer(project.root / "model"), {}
    theirs = json.loads((project.root / "prompts.json").read_text())
    for name in theirs:
        project.set(template=name)
        try:
            run = OtherRun(Project.find(project.path), project.root / "out", base, str(python))
            form = run.prompt_format()
        except UnknownFormat:
            continue
        template = ChatTemplate(form.template, base.special)
        ours[name] = [template.render(chat, add_generation_prompt=True) for chat in CHATS]
    print(len(ours), "of", len(theirs), theirs.keys() - ours.keys())
    assert len(ours) > 0.8 * len(theirs)
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize("trainer", RUNS)
def test_the_export_has_the_format_of_the_run(config, trainer_python, gpuready, trainer):
    module, changes, expected = RUNS[trainer]
    project, python = config(trainer, max_steps=2, **changes), trainer_python(trainer)
    (project.root / "mine.jinja").write_text(MINE)
    rows = [{"instruction": f"Say {n}", "input": "", "output": "oak"} for n in range(8)]
    write_lines(project.root / "alpaca.jsonl", rows)
    subprocess.run([python, "-m", *module, project.path], check=True)
    named = ("--config", project.path) if trainer == "llamafactory" else ()
    flags = ("--adapter", "out", "--out", "merged", "--python", python)
    if named:
        assert "LLaMA-Factory config" in gpuready("export", *flags).err
    result = gpuready("export", *flags, *named)
    assert result.code == 0, result.err
    template = Tokenizer(project.root / "merged").template
    assert template.render(turns("Hi"), add_generation_prompt=True).endswith(expected)
