"""Run by a real trainer's Python: prepares the data of each project named, and counts it."""

import copy
import json
import os
import sys
from pathlib import Path

import yaml

CONFIG = "run.yaml"


def counted(rows, evaluation, names=("input_ids",), labels=("labels",), **others):
    rows = list(rows)
    counts = {"sequences": len(rows), "eval_rows": len(evaluation or ())}
    if rows and names[0] in rows[0]:
        counts["tokens"] = sum(len(row[name]) for row in rows for name in names)
    if rows and labels[0] in rows[0]:
        counts["trained_tokens"] = sum(int(n != -100) for r in rows for k in labels for n in r[k])
    return counts | others


def without(counts, *names):
    return {name: value for name, value in counts.items() if name not in names}


def axolotl():
    from axolotl.cli.config import load_cfg
    from axolotl.loaders import load_tokenizer
    from axolotl.utils.data import prepare_datasets, prepare_preference_datasets

    cfg = load_cfg(CONFIG, dataset_num_proc=1, bf16=False, dataset_prepared_path="prepared")
    if cfg.rl:  # it leaves text, for TRL to tokenize
        return counted(*prepare_preference_datasets(cfg, load_tokenizer(cfg)))
    train, evaluation, _, _ = prepare_datasets(cfg, load_tokenizer(cfg))
    if cfg.reward_model:
        return counted(train, evaluation, ("chosen_ids", "rejected_ids"))
    counts = counted(train, evaluation)
    if cfg.sample_packing and cfg.pretraining_dataset:  # packed already, and padded
        return without(counts, "sequences", "tokens")
    counts["rows"] = counts.pop("sequences")  # it packs later, in its sampler
    return counts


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
    train, evaluation = found["train_dataset"], found.get("eval_dataset")
    if stage == "rm":
        sides = ("chosen", "rejected")
        return counted(
            train, evaluation, [f"{s}_input_ids" for s in sides], [f"{s}_labels" for s in sides]
        )
    counts = counted(train, evaluation)
    return without(counts, "tokens") if data.packing and stage == "sft" else counts  # padded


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
    train, evaluation = trainer.train_dataset, trainer.eval_dataset
    if method == "dpo":  # its collator cuts
        batch = trainer.data_collator(list(train))
        tokens, trained = (int(batch[key].sum()) for key in ("attention_mask", "completion_mask"))
        return counted(train, evaluation, tokens=tokens, trained_tokens=trained)
    names = ("chosen_ids", "rejected_ids") if method == "reward" else ("input_ids",)
    return counted(train, evaluation, names)


if __name__ == "__main__":
    for folder in sys.argv[2:]:
        os.chdir(folder)
        try:
            result = globals()[sys.argv[1]]()
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error} ({error.__cause__})"[:400]}
        Path("counts.json").write_text(json.dumps(result))
