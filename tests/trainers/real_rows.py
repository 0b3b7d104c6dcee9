"""Run by a real trainer's Python: prepares each project's data, and counts its tokens."""

import copy
import json
import os
import sys
from pathlib import Path

import yaml

CONFIG = "run.yaml"


def counted(rows, names=("input_ids",)):
    """The tokens, where the prepared rows hold them."""
    rows = list(rows)
    has_tokens = rows and names[0] in rows[0]
    return sum(len(row[name]) for row in rows for name in names) if has_tokens else None


def axolotl():
    from axolotl.cli.config import load_cfg
    from axolotl.loaders import load_tokenizer
    from axolotl.utils.data import prepare_datasets, prepare_preference_datasets

    cfg = load_cfg(CONFIG, dataset_num_proc=1, bf16=False, dataset_prepared_path="prepared")
    prepare = prepare_preference_datasets if cfg.rl else prepare_datasets
    tokens = counted(prepare(cfg, load_tokenizer(cfg))[0])
    return None if cfg.sample_packing and cfg.pretraining_dataset else tokens  # padded


def llamafactory():
    from llamafactory.data import TEMPLATES, get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    settings = yaml.safe_load(Path(CONFIG).read_text()) | {"use_cpu": True, "report_to": "none"}
    model, data, training, tuning, _ = get_train_args(settings)
    module, stage = load_tokenizer(model), {"dpo": "rm"}.get(tuning.stage, tuning.stage)
    untouched = {name: copy.copy(template) for name, template in TEMPLATES.items()}
    try:
        template = get_template_and_fix_tokenizer(module["tokenizer"], data)
        found = get_dataset(template, model, data, training, stage, **module)
    finally:
        TEMPLATES.update(untouched)
    names = ("chosen_input_ids", "rejected_input_ids") if stage == "rm" else ("input_ids",)
    return None if data.packing else counted(found["train_dataset"], names)  # padded


class Prepared(BaseException):
    pass


def trl():
    import importlib

    from transformers import Trainer

    def stop(trainer, **_):
        raise Prepared(trainer)

    Trainer.train = stop
    method = Path("method").read_text()
    script = importlib.import_module(f"trl.scripts.{method}")
    flags = ["--config", CONFIG, "--use_cpu", "true", "--report_to", "none"]
    try:
        script.main(*script.make_parser().parse_args_and_config(flags))
    except Prepared as prepared:
        (trainer,) = prepared.args
    names = ("chosen_ids", "rejected_ids") if method == "reward" else ("input_ids",)
    return counted(trainer.train_dataset, names)


if __name__ == "__main__":
    for folder in sys.argv[2:]:
        os.chdir(folder)
        try:
            result = {"tokens": globals()[sys.argv[1]]()}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error} ({error.__cause__})"[:400]}
        Path("counts.json").write_text(json.dumps(result))
