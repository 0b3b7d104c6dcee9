"""A recipe's run as the request that the training workers take."""

from __future__ import annotations

from gpuready.plan.jobs import has_experts, model_job
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer
from gpuready.workers.messages.training import TrainingJob


def training_job(trainer: Trainer, plan: RunPlan) -> TrainingJob:
    """For this machine. The trainer reads the very tokens that the checks saw."""
    training, data = trainer.project.require_recipe().training, trainer.scan(plan)
    model, tokenizer = trainer.model, trainer.tokenizer
    padding = next(filter(tokenizer.special.get, ("pad_token", "eos_token")), None)
    pad_id = (tokenizer.id_of(padding) if padding else None) or 0
    pad = tokenizer.backend.id_to_token(pad_id)
    return {
        "model": model_job(plan, model, plan.hardware.local_device),
        "arguments": {
            "num_train_epochs": plan.schedule.epochs.value,
            "per_device_train_batch_size": plan.batch_size.value,
            "gradient_accumulation_steps": plan.gradient_accumulation_steps.value,
            "learning_rate": plan.learning_rate.value,
            "lr_scheduler_type": plan.schedule.scheduler.value,
            "optim": plan.optimizer.value,
            "warmup_steps": training.warmup_steps,
            "weight_decay": training.weight_decay,
            "logging_steps": training.logging_steps,
            "save_steps": training.save_steps,
            "max_grad_norm": training.max_grad_norm,
            "seed": training.seed,
            "eval_steps": training.eval_steps if data.totals and data.totals.eval_rows else None,
            "report_to": training.report_to,
        },
        "warmup_ratio": training.warmup_ratio,
        "checkpoints_kept": training.save_total_limit,
        "tokenizer_file": str(model.folder / "tokenizer.json"),
        "special_tokens": {"pad_token": pad, "eos_token": tokenizer.special.get("eos_token", pad)},
        "pad_id": pad_id,
        "has_experts": has_experts(model),
        "sharded": plan.sharding is not None,
        "tokens": {"eval" if s.source.is_eval else "train": str(s.folder) for s in data.scans},
    }
