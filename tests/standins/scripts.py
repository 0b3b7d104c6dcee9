"""Training scripts for the small project, made of parts that a test can replace."""

import json
import textwrap

LOAD = """
import os, sys, torch, transformers as T
from datasets import load_dataset
tok = T.AutoTokenizer.from_pretrained("model")
model = T.AutoModelForCausalLM.from_pretrained("model")
"""
DATA = """
def encode(row):
    ids = tok(row["messages"][-1]["content"] + tok.eos_token)["input_ids"]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
data = load_dataset("json", data_files="train.jsonl", split="train")
data = data.map(encode, remove_columns="messages")
collate = T.DataCollatorForSeq2Seq(tok)
"""
TRAINER = """
args = T.TrainingArguments("out", num_train_epochs=30, save_steps=40,
                           per_device_train_batch_size=4)
trainer = T.Trainer(model=model, args=args, train_dataset=data, data_collator=collate)
"""
TRAIN = "trainer.train()"
SAVE = 'trainer.save_model("tuned")'
LOOP = """
loader = torch.utils.data.DataLoader(data, batch_size=4, collate_fn=collate)
optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=1e-3)
for epoch in range(5):
    for number, batch in enumerate(loader, 1):
        model(**batch.to("cuda")).loss.backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
model.save_pretrained("tuned")
"""
JUDGED = "run.rehearsal,data.batches,run.result,run.effects,config.options,stack.pins"


class ScriptProject:
    def __init__(self, project, gpuready, python):
        self.project, self.root, self.python = project, project.root, python
        self._gpuready = gpuready

    def write(self, *parts, name="train.py"):
        text = "".join(textwrap.dedent(part).strip("\n") + "\n" for part in parts)
        (self.root / name).write_text(text)
        return self

    def write_notebook(self, *sources):
        cells = [{"cell_type": "markdown", "metadata": {}, "source": "# Tuning"}] + [
            {"cell_type": "code", "metadata": {}, "source": textwrap.dedent(source).lstrip("\n")}
            for source in sources
        ]
        book = {"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": cells}
        (self.root / "train.ipynb").write_text(json.dumps(book))
        return self

    def place_of(self, text, name="train.py"):
        lines = (self.root / name).read_text().splitlines()
        return {"file": name, "line": next(n for n, line in enumerate(lines, 1) if text in line)}

    def run(self, task, *flags, command=("python", "train.py")):
        return self._gpuready(task, "--json", "--python", self.python, *flags, "--", *command)

    def preflight(self, *command, card="RTX 4090", only=JUDGED, flags=()):
        flags = (*flags, *(("--for-gpu", card) if card else ("--device", "cpu")))
        flags += ("--only", only) if only else ()
        return self.run("preflight", *flags, command=command or ("python", "train.py"))

    def contents(self):
        files = (path for path in self.root.rglob("*") if ".gpuready" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in files}
