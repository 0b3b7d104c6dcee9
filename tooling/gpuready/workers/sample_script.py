"""A user's usual LoRA script, for `nox -s hardware`: `train.py MODEL DATA OUTPUT BATCH LENGTH`.

It imports nothing of ours, and leaves the figures that our own trainer's summary has.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

model, data, output, batch, length = sys.argv[1:]
on_gpu = torch.cuda.is_available()
bf16 = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
precision = "bfloat16" if bf16 else "float32"
seconds: list[float] = []


class StepTimes(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.monotonic() - self.began)


trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, precision)),
    trl.SFTConfig(
        output_dir=output,
        num_train_epochs=1,
        learning_rate=0.001,
        per_device_train_batch_size=int(batch),
        max_length=int(length),
        gradient_checkpointing=True,
        bf16=bf16,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_steps=8,
        report_to="none",
    ),
    train_dataset=datasets.load_dataset("json", data_files=data, split="train", cache_dir="cache"),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[StepTimes()],
)
trainer.train()
trainer.save_model()

peak_ram = None
if sys.platform == "linux":
    import resource

    peak_ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
summary = {
    "losses": [[e["step"], e["loss"]] for e in trainer.state.log_history if "loss" in e],
    "step_seconds": statistics.median(seconds),
    "precision": precision,
    "peak_gpu_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
    "peak_ram_bytes": peak_ram,
}
Path(output, "summary.json").write_text(json.dumps(summary), encoding="utf-8")
