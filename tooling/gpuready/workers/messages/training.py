"""Training."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpuready.workers.protocol import Worker

Dtype = Literal["bfloat16", "float16", "float32"]

MOST_PARAMETERS = 500_000_000  # of a model that a check builds with weights


class Quantization(TypedDict):
    bits: int
    quant_type: str
    double_quant: bool
    compute_dtype: Dtype


class Lora(TypedDict):
    r: int
    alpha: float
    dropout: float
    bias: str
    targets: str | list[str]  # an empty list leaves the choice to peft
    target_parameters: list[str]
    modules_to_save: list[str]
    token_ids: list[int]  # whose rows are trained; the embedding grows to hold them


class ModelJob(TypedDict):
    """The model as it is loaded and adapted."""

    name: str
    folder: str
    trust_remote_code: bool
    device: str
    precision: Dtype
    attention: str | None
    quantization: Quantization | None
    lora: Lora | None
    gradient_checkpointing: bool


class Arguments(TypedDict):
    """By the names of transformers' TrainingArguments."""

    num_train_epochs: float
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    learning_rate: float
    lr_scheduler_type: str
    warmup_steps: int
    weight_decay: float
    logging_steps: int
    save_steps: int
    optim: str
    max_grad_norm: float
    seed: int
    eval_steps: int | None
    report_to: str


class TrainingJob(TypedDict):
    model: ModelJob
    arguments: Arguments
    warmup_ratio: float
    checkpoints_kept: int
    tokenizer_file: str
    special_tokens: dict[str, str]
    pad_id: int
    has_experts: bool
    sharded: bool
    tokens: dict[str, str]  # the token store of "train", and of "eval" if there is one


class RunRequest(TypedDict):
    job: TrainingJob
    output: str
    max_steps: int | None
    resume_step: int
    adapter_files: dict[str, str]  # text, by name, that is saved with every copy of the adapter


class RunResult(TypedDict):
    finished: bool
    steps: int
    planned_steps: int
    eval_loss_before: float | None
    eval_loss_after: float | None
    best_step: int | None  # whose adapter was kept, if evaluations during the run chose one
    eval_losses: list[list[float]]
    losses: list[list[float]]  # step, loss
    step_seconds: float | None  # the median, without saving and evaluating
    processes: int
    peak_gpu_bytes: int | None
    peak_ram_bytes: int
    paged_bytes: int  # of the optimizer's state, which the driver may move off the GPU


RUN: Worker[RunRequest, RunResult] = Worker("training.run")
