"""Every key of a recipe, with its type, limits and default."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
ProperShare = Annotated[float, Meta(ge=0, lt=1)]
AboveZero = Annotated[float, Meta(gt=0)]
ZeroOrMore = Annotated[float, Meta(ge=0)]
Reference = Annotated[str, Meta(pattern=r"^[\w.]+:\w+$", description="module:function")]

Scheduler = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup",
    "inverse_sqrt",
]  # fmt: skip
Optimizer = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit",
    "paged_adamw_32bit", "lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit",
    "adafactor", "adagrad", "rmsprop", "sgd",
]  # fmt: skip


class Section(Struct, frozen=True, kw_only=True):
    pass


class Model(Section, frozen=True):
    base_model: Text
    max_seq_length: Annotated[int, Meta(ge=2)] = 2048
    trust_remote_code: bool = False
    attn_implementation: Literal["eager", "sdpa", "flash_attention_2"] | None = None
    chat_template: Text | None = None
    eos_token: Text | None = None
    special_tokens: tuple[Text, ...] = ()


class Quantization(Section, frozen=True):
    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    bnb_4bit_use_double_quant: bool = True
    bnb_4bit_compute_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"


class Lora(Section, frozen=True):
    r: Positive = 16
    alpha: AboveZero = 32
    dropout: ProperShare = 0.05
    bias: Literal["none", "all", "lora_only"] = "none"
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    target_modules: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] = "all-linear"
    modules_to_save: tuple[Text, ...] = ()


class Training(Section, frozen=True):
    output_dir: Text = "outputs/run"
    num_train_epochs: AboveZero = 3
    max_steps: Positive | None = None
    per_device_train_batch_size: Positive = 1
    gradient_accumulation_steps: Positive = 1
    learning_rate: Annotated[float, Meta(gt=0, lt=1)] = 2e-4
    lr_scheduler_type: Scheduler = "cosine"
    warmup_steps: Count = 0
    warmup_ratio: ProperShare = 0
    weight_decay: ZeroOrMore = 0
    logging_steps: Positive = 10
    save_steps: Positive = 100
    save_total_limit: Positive = 2
    eval_steps: Positive | None = None
    report_to: Literal["none", "tensorboard", "wandb"] = "none"
    sharding: Literal["none", "fsdp"] = "none"
    gradient_checkpointing: bool = True  # when it is not written, the memory trace may turn it off
    optim: Optimizer = "adamw_torch"
    # With neither set, the GPU decides: bf16 where it has it, else fp16.
    bf16: bool | None = None
    fp16: bool | None = None
    max_grad_norm: ZeroOrMore = 1
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 42
    train_on_completions_only: bool = True


class Data(Section, frozen=True):
    dataset_path: Text = "data/processed/train.jsonl"
    eval_path: Text | None = None
    eval_split: ProperShare = 0.2
    sources: tuple[Text, ...] = ()
    ingested_sources: tuple[Text, ...] = ()
    synthetic_sources: tuple[Text, ...] = ()
    columns: dict[str, Text] = field(default_factory=dict)
    max_rejected: Share = 0.02
    seed: Count = 42


class Corpus(Section, frozen=True):
    min_curated: Count = 0
    min_per_category: Count = 0
    min_eval: Count = 0
    categories: tuple[Text, ...] = ()


class Safety(Section, frozen=True):
    guard: Reference
    probes: Text
    timeout: AboveZero = 60


class Env(Section, frozen=True):
    python: Text | None = None
    known_good_torch: Annotated[
        str, Meta(pattern=r"^\d+\.\d+\.\d+\+cu\d+$", description="a build such as 2.5.1+cu121")
    ] = "2.5.1+cu121"


class Thresholds(Section, frozen=True):
    tiny_tok_s_floor: ZeroOrMore | None = None
    max_disk_wait_share: Share | None = None
    min_cpu_cuda_agreement: Share | None = None


class Engine(Section, frozen=True):
    model: Text | None = None
    quant: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "q8_0"
    thresholds: Thresholds = Thresholds()


class Preflight(Section, frozen=True):
    ignore: tuple[Text, ...] = ()
    checks: tuple[Reference, ...] = ()


class Recipe(Section, frozen=True):
    model: Model
    version: Literal[1] = 1
    quantization: Quantization = Quantization()
    lora: Lora = Lora()
    training: Training = Training()
    data: Data = field(default_factory=Data)
    corpus: Corpus | None = None
    safety: Safety | None = None
    env: Env = Env()
    engine: Engine = Engine()
    preflight: Preflight = Preflight()
