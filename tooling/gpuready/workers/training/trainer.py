"""trl's SFTTrainer, reading the tokens that were checked and keeping no pickles."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from gpuready.workers import checkpoints
from gpuready.workers.messages.training import Dtype, TrainingJob
from gpuready.workers.protocol import KnownFault
from gpuready.workers.token_store import TokenReader
from gpuready.workers.training import patches
from gpuready.workers.training.adapter import add_adapter
from gpuready.workers.training.lean import find_shortcuts, take_shortcuts
from gpuready.workers.training.model import dtype_of, load_model, weights_not_finite
from gpuready.workers.training.state import load_state, save_state


class Trainer(patches.TrainerHooks, trl.SFTTrainer):  # type: ignore[misc]
    checkpoints_kept, is_sharded = 1, False
    adapter_files: Mapping[str, str] = {}

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.autocast():  # accelerate has not wrapped a sharded model in it
            result = self.model_loss(*args, **kwargs)
        loss = result[0] if isinstance(result, tuple) else result
        # The first evaluation counts too: a large one would otherwise run to its end.
        if (self.model.training or not self.state.global_step) and not torch.isfinite(loss):
            raise self._not_finite(float(loss.detach()))
        return result

    def _not_finite(self, loss: float) -> KnownFault:
        if step := self.state.global_step:
            return KnownFault("run.diverged", f"the loss became {loss} at step {step + 1}")
        first = f"the loss of {self.model.name_or_path} is {loss} before any training"
        if self.is_sharded:  # other ranks hold the weights that would tell
            return KnownFault("model.damaged", first)
        if names := weights_not_finite(self.model.get_base_model()):
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            name = names[0].replace(".base_layer", "")
            return KnownFault(
                "model.damaged", f"{first}: its weights hold NaN or infinity, in {name}{more}"
            )
        if self.args.fp16:
            return KnownFault("config.unsupported-on-gpu", f"{first}: it overflows fp16")
        return KnownFault("model.damaged", f"{first}: its weights are finite, but overflow")

    def whole(self, state: Any) -> Any:
        """With no tensor sharded. Every rank must ask."""
        if not self.is_sharded:
            return state
        from gpuready.workers.training.sharding import gathered

        return gathered(state)

    def trained_weights(self) -> dict[str, Any]:
        """Every rank must ask."""
        if self.is_sharded:
            self.model.reshard()  # an evaluation leaves the head gathered
        weights = {n: p.detach() for n, p in self.model.named_parameters() if p.requires_grad}
        return dict(self.whole(weights))

    def save_adapter(self) -> Path | None:
        """Every rank calls it, and each node's first gets a folder to `publish`."""
        weights = self.trained_weights()
        if not all(torch.isfinite(weight).all() for weight in weights.values()):
            step = self.state.global_step
            raise KnownFault("run.diverged", f"the adapter's weights became NaN at step {step}")
        if not self.is_local_process_zero():
            return None
        partial = Path(self.args.output_dir, f".partial-{self.args.process_index}")
        shutil.rmtree(partial, ignore_errors=True)
        # "auto" would ask the Hub whether the vocabulary has changed.
        self.model.save_pretrained(
            partial, save_embedding_layers=False, state_dict=weights if self.is_sharded else None
        )
        (partial / "README.md").unlink(missing_ok=True)
        for name, text in self.adapter_files.items():
            (partial / name).write_text(text, encoding="utf-8")
        return partial

    def save_checkpoint(self) -> None:
        """Whole or absent, and the same whether or not the run is sharded.

        Each node keeps its own, since nodes need not share a disk.
        """
        output, scaler = Path(self.args.output_dir), self.accelerator.scaler
        state = {
            "optimizer": self.whole(self.optimizer.state_dict()),
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }
        if partial := self.save_adapter():
            self.state.save_to_json(partial / "trainer_state.json")
            save_state(state, partial)
            publish(partial, checkpoints.checkpoint_path(output, self.state.global_step))
            checkpoints.rotate(output, self.checkpoints_kept)

    def load_training_state(self, checkpoint: str) -> None:
        state = load_state(Path(checkpoint))
        if self.is_sharded:
            from gpuready.workers.training.sharding import like

            weights = [
                weight for group in self.optimizer.param_groups for weight in group["params"]
            ]
            for index, moments in state["optimizer"]["state"].items():
                moments |= {name: like(weights[index], whole) for name, whole in moments.items()}
        self.optimizer.load_state_dict(state["optimizer"])
        patches.page_again(getattr(self.optimizer, "optimizer", self.optimizer))
        self.lr_scheduler.load_state_dict(state["scheduler"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


class _Reseed(transformers.TrainerCallback):  # type: ignore[misc]
    """Dropout then depends only on the step, so a resumed run repeats an unbroken one."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.manual_seed(hash((args.seed, state.global_step, args.process_index)) % 2**63)


def publish(partial: Path, folder: Path) -> None:
    for file in partial.iterdir():
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    try:
        partial.rename(folder)
    except OSError:
        if not folder.exists():  # or else a node that shares this disk got there first
            raise
        shutil.rmtree(partial)


def make_trainer(
    job: TrainingJob, arguments: Any, callbacks: Sequence[Any] = (), checkpoint: str | None = None
) -> Trainer:
    transformers.set_seed(arguments.seed)
    if job["sharded"]:
        from gpuready.workers.training import sharding

        with sharding.loading_shards(job["model"]["device"]) as shards:
            model = load_model(job["model"])
    else:
        model = load_model(job["model"])
    take_shortcuts(model, find_shortcuts(job["model"]))
    model = add_adapter(model, job["model"], checkpoint)
    patches.save_activations(model, job["model"])
    if arguments.world_size > 1 and not job["sharded"]:
        has_unused = job["has_experts"] or _has_unused_weights(model, job["model"]["precision"])
        arguments.ddp_find_unused_parameters = has_unused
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
        model=model,
        args=arguments,
        processing_class=tokenizer,
        train_dataset=rows["train"],
        eval_dataset=rows.get("eval"),
        data_collator=lambda batch: pad([readers[item["split"]][item["row"]] for item in batch]),
        callbacks=[_Reseed(), *callbacks],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.checkpoints_kept = job["checkpoints_kept"]
    patches.keep_adapter_in_float32(trainer.model)
    if checkpoint:  # only now, since trl may have rounded the adapter to bf16
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(checkpoint, device="cpu"))
    if job["sharded"]:  # last, since trl replaces the adapter's tensors
        sharding.shard(trainer.model, shards, job["model"]["device"])
        patches.keep_out_of_ddp(trainer.model)
        trainer.is_sharded = True
    return trainer


def _has_unused_weights(model: Any, precision: Dtype) -> bool:
    """DDP waits for every gradient, and a layer that shares another's keys gives it none."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    mixed = precision != "float32"
    with torch.autocast(model.device.type, dtype_of(precision) if mixed else None, enabled=mixed):
        logits = model(input_ids=torch.arange(4, device=model.device)[None]).logits
    gradients = torch.autograd.grad(logits.sum(), trained, allow_unused=True)
    return any(gradient is None for gradient in gradients)


def make_arguments(job: TrainingJob, output: str, max_steps: int | None) -> Any:
    """Before anything else, since making them chooses this process's device."""
    given: dict[str, object] = {**job["arguments"]}
    if job["warmup_ratio"]:
        # transformers 5 reads a `warmup_steps` below 1 as the ratio that had a field of its own.
        has_ratio = "warmup_ratio" in trl.SFTConfig.__dataclass_fields__
        given["warmup_ratio" if has_ratio else "warmup_steps"] = job["warmup_ratio"]
    if "loss_type" in trl.SFTConfig.__dataclass_fields__:
        given["loss_type"] = "nll"  # trl 1.14's default would replace our forward pass with its own
    on_cpu, precision = job["model"]["device"] == "cpu", job["model"]["precision"]
    return trl.SFTConfig(
        **given,
        output_dir=output,
        max_steps=max_steps or -1,
        per_device_eval_batch_size=given["per_device_train_batch_size"],
        use_cpu=on_cpu,
        bf16=precision == "bfloat16",
        fp16=precision == "float16",
        gradient_checkpointing=False,  # `add_adapter` has seen to it
        ddp_backend="gloo" if on_cpu and int(os.environ.get("WORLD_SIZE", "1")) > 1 else None,
        dataloader_pin_memory=not on_cpu,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        max_length=None,
        prediction_loss_only=True,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        eval_strategy="steps" if given["eval_steps"] else "no",
    )
