"""The one description of a run. Checks, the memory trace, the rehearsal and `train` all read it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from gpuready.base.commands import short_path
from gpuready.findings import Finding, Place
from gpuready.machine.gpu import Gpu, Pair
from gpuready.plan.hardware import Hardware
from gpuready.workers.messages.training import Dtype

T = TypeVar("T", covariant=True)
NewT = TypeVar("NewT")

Method = Literal[
    "sft", "pretrain", "dpo", "kto", "orpo", "grpo", "reward", "classification", "other"
]
Adapter = Literal["lora", "qlora", "full", "other"]
# The model types whose loss Liger fuses. For any other, a trainer only warns and goes on.
LIGER_FAMILIES = (
    "deepseek_v3", "exaone4", "falcon_h1", "gemma", "gemma2", "gemma3", "gemma3_text", "gemma4",
    "gemma4_text", "glm4", "glm4v", "gpt_oss", "granite", "hunyuan_v1_dense", "hunyuan_v1_moe",
    "internvl", "llama", "llama4", "llama4_text", "llava", "ministral", "mistral", "mixtral",
    "mllama", "nemotron", "olmo2", "olmo3", "paligemma", "phi3", "qwen2", "qwen2_5_vl", "qwen2_vl",
    "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl",
    "qwen3_vl_moe", "smollm3", "smolvlm",
)  # fmt: skip


@dataclass(frozen=True)
class Setting(Generic[T]):
    """A value with the key that sets it, so that a finding can speak in the user's own keys."""

    value: T
    key: str
    where: tuple[Place, ...] = ()  # the key's line, or for a default where it would go
    is_default: bool = True

    def to(self, value: NewT) -> Setting[NewT]:
        return Setting(value, self.key, self.where, self.is_default)


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Setting[int]
    alpha: Setting[float]
    dropout: Setting[float]
    bias: str = "none"
    # As peft takes them: "all-linear", a regular expression or a list of names. With an empty
    # list it chooses for the model's family.
    targets: Setting[str | tuple[str, ...]]
    target_parameters: tuple[str, ...] = ()  # fused experts, which are no modules
    modules_to_save: Setting[tuple[str, ...]] | None = None  # trained whole, beside the adapter
    special_tokens: tuple[str, ...] = ()  # added to the tokenizer, with their rows trained
    all_linear: str = "all-linear"  # as `targets` is written for every linear layer
    drops_out_experts: bool = True  # peft refuses that, so a trainer may turn it off for them


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """bitsandbytes' settings, which count only when `bits` is set."""

    bits: Setting[int | None]
    quant_type: str = "nf4"
    double_quant: bool = True
    compute_dtype: Setting[Dtype]
    is_bitsandbytes: bool = True


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: Setting[float]
    max_steps: Setting[int | None]
    scheduler: Setting[str]
    warmup: Setting[float]  # steps, or below 1 a share of them

    def warmup_steps(self, steps: int) -> int:
        if self.scheduler.value == "constant":
            return 0
        warmup = self.warmup.value
        return math.ceil(warmup * steps) if warmup < 1 else int(warmup)


@dataclass(frozen=True, kw_only=True)
class Saving:
    # Steps between checkpoints, or below 1 a share of the run. None saves no checkpoint.
    every: Setting[float | Literal["epoch", "best"] | None]
    limit: Setting[int | None]  # None keeps them all
    only_model: Setting[bool] | None = None  # None if the trainer has no such key
    loads_best: bool = False
    is_understood: bool = True  # we know what a checkpoint holds, and when one is written

    def written(self, steps: int | None, epochs: float | None) -> int | None:
        """How many checkpoints the run writes, with one at its last step. None is unknown."""
        every = self.every.value
        if every is None:
            return 0
        if isinstance(every, str):
            return math.ceil(epochs) if epochs and every == "epoch" else None
        if steps is None:
            return math.ceil(1 / every) if every < 1 else None
        return math.ceil(steps / max(math.ceil(every * steps) if every < 1 else every, 1))


@dataclass(frozen=True)
class Resuming:
    checkpoint: Setting[Path | None]  # the one that the trainer picks, whole or not
    refusal: str | None = None  # why it would resume from none
    key: str = "resume_from_checkpoint"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    batch_size: Setting[int]  # for one device
    rows: int | None = None  # of the whole set; None is as many as the scan of the data finds
    length: int | None = None  # of its longest row, with padding; None is as in training
    # Set if every batch's predictions are kept for the metrics, as they are for compute_metrics.
    keeps_logits: Setting[object] | None = None
    # Bytes kept for each token, if preprocess_logits_for_metrics reduces them. None is all logits.
    kept_bytes_a_token: float | None = None
    # Batches after which what is kept moves to RAM. None leaves it all on the device.
    accumulation_steps: Setting[int | None] = Setting(None, "eval_accumulation_steps")
    chunked_loss: bool = False  # Liger's loss, for one, is fused only in training


@dataclass(frozen=True, kw_only=True)
class Generation:
    """GRPO's. The plan's rows are then the prompts, and its batch counts completions."""

    completions: Setting[int]  # for each prompt
    max_new_tokens: Setting[int]
    rows: int | None = None  # that one device generates at once; None is all those of a step
    vllm: Literal["colocate", "server"] | None = None  # None is transformers' generate
    vllm_share: Setting[float] = Setting(0.3, "vllm_gpu_memory_utilization")  # of the card
    vllm_sleeps: bool = False  # it gives its memory back while the model trains


class Remedy(NamedTuple):
    text: str
    where: tuple[Place, ...]


@dataclass(frozen=True, kw_only=True)
class Sharding:
    library: Setting[Literal["deepspeed", "fsdp"]]
    stage: int  # ZeRO's: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    is_flat: bool = False  # FSDP1, which joins the weights of a layer into one tensor
    loads_whole: bool = False  # each GPU quantizes the whole model before it keeps its part
    bucket: int | None = None  # DeepSpeed's reduce_bucket_size; None is "auto", the width squared
    saves_parts: Remedy | None = None  # each rank saves its own, unless this is done
    gathers_at_end: Literal["never", "from a checkpoint", "always"] = "never"  # even so
    reads_own_save: bool = False  # after each save, the trainer opens the whole weights


@dataclass(frozen=True, kw_only=True)
class Need:
    """A setting that works only with a package, or on some GPUs."""

    setting: Setting[object]
    name: str
    way_out: str  # a remedy that does without it
    packages: tuple[str, ...] = ()  # any one will do; the first is the one to install
    capability: Pair | None = None
    torch: str | None = None  # the oldest release with which it works
    logs_in: bool = False  # to wandb, which stops the run to ask for a key if it has none
    is_optional: bool = False  # without the package, the trainer goes on another way


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Changes that a remedy may ask for, as this trainer's file spells them."""

    checkpointing: str
    four_bit: str
    unquantized: str
    bfloat16: str
    float16: str
    float32: str
    sdpa: str
    lora: str | None = None  # in place of full tuning
    half_weights: str | None = None
    sharding: str | None = None
    fused_loss: str | None = None  # a loss that never holds the logits whole
    small_optimizer: str | None = None  # Adam in 8 bits
    quantized_experts: str | None = None
    plain_kernels: str | None = None  # in place of those that the trainer has for GPUs

    def assign(self, setting: Setting[object], value: object) -> str:
        return f"{setting.key}{'' if setting.key.startswith('-') else ':'} {value}"


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    trainer: str
    title: str = ""  # of another trainer, as people write it
    config: Path
    base_model: Setting[str]
    trust_remote_code: Setting[bool]
    method: Method
    lora: Lora | None  # None trains the model's own weights
    quantization: Quantization
    precision: Setting[Dtype]
    attention: Setting[str | None]  # None leaves it to the model
    gradient_checkpointing: Setting[bool]
    optimizer: Setting[str]
    learning_rate: Setting[float]
    max_seq_length: Setting[int | None]  # None is no limit
    batch_size: Setting[int]  # for one device
    gradient_accumulation_steps: Setting[int]
    schedule: Schedule
    output_dir: Setting[Path]
    saving: Saving
    hardware: Hardware  # what the run will use, which may be less than the machine has
    edits: Edits
    other_adapter: Setting[str] | None = None  # such as OFT, or some layers only
    weights_dtype: Dtype | Literal["auto"] | None = None  # as loaded; None is the precision
    trains_in_float32: bool = False  # of the model's own weights; an adapter's always are
    autocasts: bool = True  # half precision is mixed, and not the weights' own dtype alone
    # The parameters that train without an adapter, as patterns for fnmatch or as regular
    # expressions that begin with ^. None is all.
    trained_names: tuple[str, ...] | None = None
    # After peft's prepare_model_for_kbit_training, "all" unquantized weights are float32.
    upcasts: Literal["all", "norms", "experts"] | None = None
    chunked_loss: bool = False  # the loss is fused, so the logits are never held whole
    fused_families: tuple[str, ...] | None = None  # the only model types for which it is
    eager_families: tuple[str, ...] = ()  # model types that get eager attention regardless
    quantizes_experts: bool = False  # bitsandbytes itself passes over fused ones
    expands_segments: bool = False  # torch's allocator does, and so hardly fragments
    is_reentrant: bool = False  # checkpointing's use_reentrant
    offloads_activations: bool = False  # what checkpointing keeps of each layer waits in RAM
    uses_unsloth: bool = False  # its kernels, its fused loss and its way of checkpointing
    splits_layers: bool = False  # one process spreads them over the GPUs, as device_map does
    evaluation: Evaluation | None = None  # None if the run never evaluates
    generation: Generation | None = None
    is_lean: bool = False  # a batch's rows lie end to end, and only trained tokens get logits
    chooses_checkpointing: bool = False  # it is on only until a trace shows that it is not needed
    fills_rows: bool = False  # packing or padding makes each as long as the limit
    drops_last_batch: bool = False  # if it is not full
    has_reference: bool = False  # the loss compares with the model as it was
    sharding: Sharding | None = None
    extends_context: bool = False  # the config scales RoPE, or changes the model's config
    resuming: Resuming | None = None  # None if the config has no say in it
    # Prepared rows that the trainer loads in place of the data. A value of None is for a folder of
    # caches, of which we cannot tell whether it loads one.
    data_cache: Setting[Path | None] | None = None
    pushes: tuple[Setting[object], ...] = ()  # to the Hub, with the machine's token
    needs_gpu: tuple[Setting[object], ...] = ()  # switches at which a run on the CPU stops
    needs: tuple[Need, ...] = ()
    unmodelled: tuple[Setting[object], ...] = ()  # they change memory, and we cannot say how
    unchecked_keys: tuple[str, ...] = ()

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus

    @property
    def adapter(self) -> Adapter:
        if self.lora is None:
            return "other" if self.other_adapter else "full"
        return "qlora" if self.quantization.bits.value == 4 else "lora"

    @property
    def sequences_a_row(self) -> int:
        """A preference pair's two sides go through the model together."""
        return 2 if self.method in ("dpo", "orpo", "reward") else 1

    @property
    def scores_rows(self) -> bool:
        """The model gives a few numbers for each row, and no logits for each token."""
        return self.method in ("reward", "classification")

    @property
    def needs_bitsandbytes(self) -> bool:
        optimizer = self.optimizer.value
        of_torchao = optimizer.startswith(("adamw_torch_", "ao_"))
        quantizes = bool(self.quantization.bits.value) and self.quantization.is_bitsandbytes
        return quantizes or ("bit" in optimizer and not of_torchao)

    @property
    def keys(self) -> dict[str, str]:
        """The user's key for each setting, by the name that a signature's remedy gives it."""
        lora = vars(self.lora) if self.lora else {}
        settings = {**vars(self), **{f"lora_{name}": value for name, value in lora.items()}}
        return {name: value.key for name, value in settings.items() if isinstance(value, Setting)}

    def steps(self, rows: int) -> int:
        """Optimizer steps for this many training rows, as transformers' Trainer counts them."""
        if self.schedule.max_steps.value:
            return self.schedule.max_steps.value
        rows *= self.generation.completions.value if self.generation else 1
        rounded = math.floor if self.drops_last_batch else math.ceil
        batches = rounded(rows / (self.batch_size.value * self.hardware.world_size))
        each_epoch = math.ceil(batches / self.gradient_accumulation_steps.value)
        return math.ceil(self.schedule.epochs.value * each_epoch)

    def with_batch(self, size: int) -> RunPlan:
        """The same rows in each step, in batches of this size."""
        rows = self.batch_size.value * self.gradient_accumulation_steps.value
        return replace(
            self,
            batch_size=self.batch_size.to(size),
            gradient_accumulation_steps=self.gradient_accumulation_steps.to(rows // size),
        )

    def describe(self) -> str:
        """What will run, in one line."""
        tuning = {"lora": "LoRA", "qlora": "QLoRA", "full": "full tuning"}.get(
            self.adapter, "tuning"
        )
        method = "" if self.method in ("sft", "other") else f" ({self.method})"
        trainer = f" with {self.title}" if self.title else ""
        count = self.hardware.world_size
        device = (
            f"{f'{count}x' if count > 1 else 'one'} {self.gpus[0].name}" if self.gpus else "CPU"
        )
        how = f" in {self.precision.value} on {device}{', sharded' if self.sharding else ''}"
        if self.hardware.driver and not self.gpus:  # a GPU is wanted, and none can be used
            how = ""
        rows = self.batch_size.value * self.gradient_accumulation_steps.value * count
        return (
            f"{tuning}{method} of {self.base_model.value}{trainer}{how}, effective batch {rows:,}"
        )

    def resumed(self) -> RunPlan:
        """As `train --resume` runs it. A checkpoint from elsewhere counts until it has its own."""
        from gpuready.plan.checkpoints import to_resume

        if not self.resuming or self.resuming.refusal:
            return self
        folder, named = self.output_dir.value, self.resuming.checkpoint
        own = to_resume(folder)
        if not own and named.value and named.value.parent != folder:
            return self
        checkpoint = Setting(own, "--resume", is_default=False)
        return replace(self, resuming=replace(self.resuming, checkpoint=checkpoint))

    def without_checkpointing(self) -> RunPlan:
        setting = self.gradient_checkpointing.to(False)
        return replace(self, gradient_checkpointing=setting, chooses_checkpointing=False)

    def settled_by(self, findings: Iterable[Finding]) -> RunPlan:
        """As it will run: whether it needs checkpointing waits for the check of its memory."""
        is_needless = any(f.figures.get("gradient_checkpointing") is False for f in findings)
        return self.without_checkpointing() if is_needless else self

    def to_json(self, steps: int | None = None, steps_left: int | None = None) -> dict[str, Any]:
        steps = steps or self.schedule.max_steps.value
        checkpoint = self.resuming.checkpoint.value if self.resuming else None
        return {
            "trainer": self.trainer,
            "base_model": self.base_model.value or None,
            "method": self.method,
            "adapter": self.adapter,
            "precision": self.precision.value,
            "max_seq_length": self.max_seq_length.value,
            "batch_size": self.batch_size.value,
            "gradient_accumulation_steps": self.gradient_accumulation_steps.value,
            "gradient_checkpointing": self.gradient_checkpointing.value,
            "gpus": len(self.gpus) * self.hardware.nodes,
            "steps": steps,
            "resume_from": checkpoint and short_path(checkpoint),
            "steps_left": steps_left if checkpoint else steps,
            "unchecked_keys": list(self.unchecked_keys),
        }
