"""trl's SFTTrainer, reading the tokens that were checked and keeping no pickles."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from gpuready.workers.protocol import Message
from gpuready.workers.token_store import TokenReader
from gpuready.workers.training.model import add_adapter, load_model
from gpuready.workers.training.state import load_state, save_state

_PASSED_THROUGH = (
    "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps",
    "learning_rate", "lr_scheduler_type", "weight_decay", "logging_steps", "save_steps", "optim",
    "max_grad_norm", "seed",
)  # fmt: skip


class Diverged(Exception):
    pass


class Trainer(trl.SFTTrainer):  # type: ignore[misc]
    checkpoints_kept = 1

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own. On a GPU trl's runs Triton kernels, which no run on a CPU can test."""
        return transformers.Trainer.compute_loss(self, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if not torch.isfinite(loss):
            raise Diverged(f"the loss became {float(loss)} at step {self.state.global_step + 1}")
        return loss

    def save_adapter(self, folder: Path) -> None:
        if not all(torch.isfinite(p).all() for p in self.model.parameters() if p.requires_grad):
            raise Diverged(f"the adapter's weights became NaN at step {self.state.global_step}")
        # "auto" would ask the Hub whether the vocabulary has changed.
        self.model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        """Whole or absent. Each node keeps its own, since nodes need not share a disk."""
        output = Path(self.args.output_dir)
        folder = output / f"checkpoint-{self.state.global_step}"
        if not self.is_local_process_zero() or folder.exists():
            return
        partial = output / f".partial-{self.args.process_index}"
        shutil.rmtree(partial, ignore_errors=True)
        self.save_adapter(partial)
        self.state.save_to_json(partial / "trainer_state.json")
        scaler = self.accelerator.scaler
        state = {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }
        save_state(state, partial)
        publish(partial, folder)
        by_step = sorted(output.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
        for old in by_step[: -self.checkpoints_kept]:
            shutil.rmtree(old, ignore_errors=True)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            state = load_state(Path(checkpoint))
            self.optimizer.load_state_dict(state["optimizer"])
            self.lr_scheduler.load_state_dict(state["scheduler"])
            if self.accelerator.scaler and state["scaler"]:
                self.accelerator.scaler.load_state_dict(state["scaler"])

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none to load: `_Reseed` derives it from the step."""


class _Reseed(transformers.TrainerCallback):  # type: ignore[misc]
    """Dropout then depends only on the step, so a resumed run repeats an unbroken one."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.manual_seed(hash((args.seed, state.global_step, args.process_index)) % 2**63)


def publish(partial: Path, folder: Path) -> None:
    for file in partial.iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    try:
        partial.rename(folder)
    except OSError:
        if not folder.exists():  # or else a node that shares this disk got there first
            raise
        shutil.rmtree(partial)


def make_trainer(job: Message, callbacks: list[Any]) -> Trainer:
    arguments = _arguments(job)  # first, since it chooses this process's device
    transformers.set_seed(arguments.seed)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=job["tokenizer_file"], **job["special_tokens"]
    )
    pad = DataCollatorForLanguageModeling(pad_token_id=job["pad_id"])
    readers = {split: TokenReader(Path(folder)) for split, folder in job["tokens"].items()}
    # The datasets hold only row numbers; the tokens stay on disk.
    rows = {
        split: datasets.Dataset.from_dict(
            {"split": [split] * len(reader), "row": range(len(reader))}
        )
        for split, reader in readers.items()
        if len(reader)
    }
    trainer = Trainer(
        model=add_adapter(load_model(job), job),
        args=arguments,
        processing_class=tokenizer,
        train_dataset=rows["train"],
        eval_dataset=rows.get("eval"),
        data_collator=lambda batch: pad([readers[item["split"]][item["row"]] for item in batch]),
        callbacks=[_Reseed(), *callbacks],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.checkpoints_kept = job["recipe"]["training"]["save_total_limit"]
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:  # trl makes a 4-bit model's adapter bf16, which fp16 rejects
            parameter.data = parameter.data.float()
    return trainer


def _arguments(job: Message) -> Any:
    training = job["recipe"]["training"]
    fields = trl.SFTConfig.__dataclass_fields__
    # transformers 5 reads a `warmup_steps` below 1 as the ratio that was once a field of its own.
    ratio = "warmup_ratio" if "warmup_ratio" in fields else "warmup_steps"
    warmup = (
        {ratio: training["warmup_ratio"]}
        if training["warmup_ratio"]
        else {"warmup_steps": training["warmup_steps"]}
    )
    on_cpu = job["device"] == "cpu"
    return trl.SFTConfig(
        **{name: training[name] for name in _PASSED_THROUGH},
        **warmup,
        output_dir=job["output"],
        max_steps=job.get("max_steps") or -1,
        per_device_eval_batch_size=training["per_device_train_batch_size"],
        use_cpu=on_cpu,
        bf16=job["precision"] == "bfloat16",
        fp16=job["precision"] == "float16",
        gradient_checkpointing=False,  # `add_adapter` has seen to it
        ddp_backend="gloo" if on_cpu and int(os.environ.get("WORLD_SIZE", "1")) > 1 else None,
        ddp_find_unused_parameters=job["has_experts"],
        dataloader_pin_memory=not on_cpu,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        max_length=None,
        prediction_loss_only=True,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
