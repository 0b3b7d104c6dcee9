"""An exception's class, its frames and the names in its message decide the code and the remedy."""

import pytest

from gpuready.facts import Facts, Options
from gpuready.findings import Place
from gpuready.findings.logs import cause_in
from gpuready.plan.edits import cause_of
from gpuready.project import Project

ENV = "/env/lib/python3.12/site-packages"


def traceback(error, *libraries):
    """Each of `libraries` is "FILE FUNCTION", below the script's own frame."""
    frames = [("/project/train.py", "<module>")]
    frames += [(f"{ENV}/{file}", name) for file, name in map(str.split, libraries)]
    lines = "".join(f'  File "{file}", line 7, in {name}\n    call()\n' for file, name in frames)
    return f"Traceback (most recent call last):\n{lines}{error}\n"


def refused(callee, name):
    return f"TypeError: {callee}() got an unexpected keyword argument '{name}'"


@pytest.mark.parametrize(
    ("text", "code", "advice"),
    [
        (
            traceback(refused("TrainingArguments.__init__", "evaluation_strategy")),
            "stack.renamed-argument",
            "write `eval_strategy` for `evaluation_strategy` (transformers 4.50.3 was the last",
        ),
        (
            traceback(refused("SFTTrainer.__init__", "max_seq_length")),
            "stack.renamed-argument",
            "`max_length` in SFTConfig in place of `max_seq_length` (trl 0.12.2 was",
        ),
        (
            traceback(refused("SFTConfig.__init__", "max_seq_length")),
            "stack.renamed-argument",
            "trl 0.19.1",
        ),
        (
            traceback(
                refused("LlamaForCausalLM.__init__", "load_in_4bit"),
                "transformers/models/auto/auto_factory.py from_pretrained",
                "transformers/modeling_utils.py from_pretrained",
            ),
            "stack.renamed-argument",
            "quantization_config=BitsAndBytesConfig(load_in_4bit=True)",
        ),
        (
            traceback(refused("Trainer.__init__", "tokenizer"), "trl/trainer/sft.py __init__"),
            "stack.renamed-argument",
            "upgrade trl",
        ),
        (
            traceback(refused("DataLoader.__init__", "workers")),
            "stack.renamed-argument",
            "correct or remove `workers`",
        ),
        (
            traceback(
                "ValueError: Some specified arguments are not used by the HfArgumentParser:"
                " ['--warmup_ratio', '0.1', '--epocs', 'all']",
                "transformers/hf_argparser.py parse",
            ),
            "stack.renamed-argument",
            "was the last release with `warmup_ratio`); correct or remove `epocs`",
        ),
        (
            traceback(f"ImportError: cannot import name 'AdamW' from 'transformers' ({ENV}/t.py)"),
            "stack.incompatible",
            "import `AdamW` from torch.optim (transformers 4.49.0",
        ),
        (
            traceback(
                "ImportError: cannot import name 'HybridCache' from 'transformers'",
                "peft/peft_model.py <module>",
            ),
            "stack.incompatible",
            "upgrade peft and transformers",
        ),
        (
            traceback("ImportError: cannot import name 'clean' from 'rows' (/project/rows.py)"),
            "run.script-error",
            "/project/train.py:7",
        ),
        (
            traceback("ModuleNotFoundError: No module named 'sklearn'"),
            "stack.missing",
            "run `python -m pip install scikit-learn`",
        ),
        (
            traceback("ModuleNotFoundError: No module named 'utils'"),
            "stack.missing",
            "utils looks like a module of your own",
        ),
        (
            traceback("ModuleNotFoundError: No module named 'google.colab'"),
            "stack.missing",
            "only Colab has",
        ),
        (
            traceback("FileNotFoundError: [Errno 2] No such file or directory: '/content/{a}'"),
            "run.file-missing",
            "copy it to this machine",
        ),
        (
            traceback("RuntimeError: shapes cannot be multiplied", "torch/nn/linear.py forward"),
            "run.script-error",
            "correct the code at /project/train.py:7",
        ),
        (
            '  File "/project/train.py", line 3\n    a b\n      ^\nSyntaxError: invalid syntax\n',
            "run.script-error",
            "/project/train.py:3",
        ),
        (
            traceback("wandb.errors.errors.CommError: returned error 403", "wandb/sdk/a.py init"),
            "run.tracker",
            "wandb login",
        ),
        (
            traceback(
                "RuntimeError: stack expects each tensor to be equal size", "torch/collate.py f"
            ),
            "data.cannot-collate",
            "a collator that pads",
        ),
    ],
    ids=lambda value: value.strip().rpartition("\n")[2][:40],
)
def test_the_remedy_names_what_to_change(text, code, advice):
    found = cause_in(text)
    assert found.code == code
    assert advice in found.fix()


def test_an_error_deep_in_a_trainer_is_not_blamed_on_the_script():
    frames = [f"transformers/trainer.py step{number}" for number in range(5)]
    assert cause_in(traceback("TypeError: odd", *frames)).code == "run.unknown"


def test_an_observed_traceback_gets_a_code_a_remedy_and_the_scripts_own_line(small_project):
    plan = Facts(Project.find(), Options(device="cpu")).plan
    cause = cause_of(traceback("KeyError: 'text'"), None, plan)
    assert cause.code == "run.script-error"
    assert cause.fix.startswith("correct the code at /project/train.py:7")
    assert cause.where == (Place("/project/train.py", 7),)
