"""The small project, with a config for another trainer in place of its recipe."""

import json

import yaml

from standins.project import turns, write_lines

SETTINGS = {
    "axolotl": {
        "base_model": "model", "datasets": [{"path": "train.jsonl", "type": "chat_template"}],
        "sequence_len": 128, "adapter": "lora", "lora_r": 4, "lora_alpha": 8,
        "lora_target_modules": ["q_proj", "v_proj"], "micro_batch_size": 2, "learning_rate": 2e-4,
        "output_dir": "out",
    },
    "llamafactory": {
        "model_name_or_path": "model", "stage": "sft", "do_train": True, "dataset": "chats",
        "dataset_dir": ".", "template": "chatml", "cutoff_len": 128,
        "per_device_train_batch_size": 2, "output_dir": "out",
    },
    "trl": {
        "model_name_or_path": "model", "datasets": [{"path": "json", "data_files": "train.jsonl"}],
        "max_length": 128, "use_peft": True, "lora_target_modules": ["q_proj", "v_proj"],
        "per_device_train_batch_size": 2, "bf16": False, "output_dir": "out",
    },
}  # fmt: skip
TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
}
CHATS = {
    "file_name": "train.jsonl",
    "formatting": "sharegpt",
    "columns": {"messages": "messages"},
    "tags": TAGS,
}
ABSENT = object()


class TrainerProject:
    def __init__(self, project, gpuready, python, trainer, changes):
        self.project, self.root, self.python, self._gpuready = (
            project,
            project.root,
            python,
            gpuready,
        )
        self.path, self.settings = project.root / "run.yaml", dict(SETTINGS[trainer])
        (self.root / "dataset_info.json").write_text(json.dumps({"chats": CHATS}))
        self.set(**changes)

    def set(self, **changes):
        self.settings = {k: v for k, v in (self.settings | changes).items() if v is not ABSENT}
        self.path.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def apply(self, fix):
        """Follow a remedy of the form "set a: 1 and b: 2"."""
        lines = fix.removeprefix("set ").partition(", which")[0].partition(", or")[0]
        self.set(**yaml.safe_load(lines.replace(" and ", "\n")))

    def write_pairs(self):
        def answer(text):
            return {"role": "assistant", "content": text}

        is_trl = "max_length" in self.settings  # which takes each side as a list
        sides = {"chosen": answer("Yes."), "rejected": answer("No.")}
        sides = {name: [turn] for name, turn in sides.items()} if is_trl else sides
        prompt = "prompt" if is_trl else "messages"
        rows = ({prompt: turns(f"Is {n} a number?"), **sides} for n in range(12))
        write_lines(self.root / "pairs.jsonl", rows)
        columns = {name: name for name in ("messages", *sides)}
        entry = CHATS | {"file_name": "pairs.jsonl", "ranking": True, "columns": columns}
        (self.root / "dataset_info.json").write_text(json.dumps({"pairs": entry}))

    def line_of(self, key):
        lines = self.path.read_text().splitlines()
        return next(n for n, line in enumerate(lines, 1) if line.strip(" -").startswith(f"{key}:"))

    def preflight(self, only="config", *flags, quick=True, device="cpu"):
        flags += ("--quick",) * quick + (("--only", only) if only else ())
        given = ("--config", self.path.name, "--python", self.python, "--device", device)
        return self._gpuready("preflight", "--json", *given, *flags)
