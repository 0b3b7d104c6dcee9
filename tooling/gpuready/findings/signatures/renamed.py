"""Arguments and names that transformers, trl and peft have removed, renamed or added.

Each release was read from the library's own wheels, to the last patch of a minor version.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Change(NamedTuple):
    names: str  # with spaces between
    release: str  # the last that had them, or with `is_new` the first
    instead: str = "remove `{name}`"
    owner: str = ""  # a pattern for the class that refuses, where the name alone does not say
    is_new: bool = False

    def advice(self, name: str) -> str:
        instead = self.instead.format(name=name)
        if self.is_new:
            return f"{instead} (`{name}` needs {self.release} or later)"
        return f"{instead} ({self.release} was the last release with `{name}`)"


def _write(new: str) -> str:
    return f"write `{new}` for `{{name}}`"


_V4 = "transformers 4.57.6"
_TRL_TRAINER = "(?:SFT|DPO|Reward|KTO|ORPO|CPO)Trainer"
_SFT_LENGTH = "set `max_length` in SFTConfig in place of `{name}`"
_PROCESSING_CLASS = "pass the tokenizer as `processing_class`"

# The first that fits counts.
ARGUMENTS = (
    Change("evaluation_strategy", "transformers 4.50.3", _write("eval_strategy")),
    Change(
        "dispatch_batches split_batches",
        "transformers 4.50.3",
        "move `{name}` into `accelerator_config`",
        "Arguments|Config",
    ),
    Change("warmup_ratio", "transformers 5.14.1", "give the same fraction as `warmup_steps`"),
    Change(
        "logging_dir",
        "transformers 5.14.1",
        "remove `{name}`, and set the variable TENSORBOARD_LOGGING_DIR if you need the folder",
        "Arguments|Config",
    ),
    Change(
        "group_by_length",
        "transformers 5.1.0",
        'set `train_sampling_strategy` to "group_by_length" in its place',
    ),
    Change("no_cuda", _V4, _write("use_cpu")),
    Change("adafactor", _V4, 'remove `{name}`, and set `optim` to "adafactor"'),
    Change("per_gpu_train_batch_size", _V4, _write("per_device_train_batch_size")),
    Change("per_gpu_eval_batch_size", _V4, _write("per_device_eval_batch_size")),
    Change("push_to_hub_token", _V4, _write("hub_token")),
    Change("push_to_hub_model_id push_to_hub_organization", _V4, "use `hub_model_id`"),
    Change("include_inputs_for_metrics", _V4, 'set `include_for_metrics` to ["inputs"]'),
    Change("include_tokens_per_second", _V4, _write("include_num_input_tokens_seen")),
    Change("fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params", _V4, "use `fsdp_config`"),
    Change(
        "overwrite_output_dir save_safetensors use_mps_device fp16_backend fp16_opt_level"
        " half_precision_backend jit_mode_eval past_index ray_scope torchdynamo tpu_num_cores"
        " use_legacy_prediction_loop",
        _V4,
    ),
    Change("use_ipex", "transformers 4.56.2"),
    Change("tokenizer", "trl 0.15.2", _PROCESSING_CLASS, "(?:SFT|DPO)Trainer"),
    Change("tokenizer", "trl 0.14.0", _PROCESSING_CLASS, "RewardTrainer"),
    Change("tokenizer", _V4, _PROCESSING_CLASS, r"^(?:Seq2Seq)?Trainer"),
    Change(
        "load_in_4bit load_in_8bit",
        _V4,
        "pass `quantization_config=BitsAndBytesConfig({name}=True)` in its place",
        "Model|For[A-Z]",
    ),
    Change("use_auth_token", _V4, _write("token")),
    Change(
        "use_flash_attention_2",
        "transformers 4.52.4",
        'pass `attn_implementation="flash_attention_2"` in its place',
    ),
    Change("max_seq_length", "trl 0.12.2", _SFT_LENGTH, "SFTTrainer"),
    Change("max_seq_length", "trl 0.19.1", _SFT_LENGTH, "SFTConfig"),
    Change(
        "dataset_text_field packing eval_packing dataset_num_proc dataset_kwargs model_init_kwargs"
        " neftune_noise_alpha",
        "trl 0.12.2",
        "pass `{name}` to SFTConfig, and that as `args`",
        "SFTTrainer",
    ),
    Change("dataset_batch_size chars_per_token num_of_sequences", "trl 0.17.0", owner="SFTConfig"),
    Change("use_liger", "trl 0.17.0", _write("use_liger_kernel"), "SFTConfig"),
    Change(
        "beta loss_type label_smoothing max_length precompute_ref_log_probs",
        "trl 0.12.2",
        "pass `{name}` to DPOConfig, and that as `args`",
        "DPOTrainer",
    ),
    Change("max_prompt_length max_target_length", "trl 0.12.2", owner="DPOTrainer"),
    Change(
        "max_prompt_length",
        "trl 0.27.2",
        "remove `{name}`, and shorten or drop long prompts in the dataset",
        "GRPOConfig",
    ),
    Change(
        "max_prompt_length max_completion_length",
        "trl 0.28.0",
        "remove `{name}`: `max_length` limits the whole row",
        "DPOConfig",
    ),
    Change("use_liger_loss", "trl 0.27.2", _write("use_liger_kernel")),
    Change("vllm_device vllm_dtype vllm_max_model_len", "trl 0.17.0", owner="GRPOConfig"),
    Change("torch_dtype", "trl 0.26.2", _write("dtype"), "ModelConfig"),
    Change("eval_strategy", "transformers 4.41", _write("evaluation_strategy"), is_new=True),
    Change("processing_class", "trl 0.12", _write("tokenizer"), _TRL_TRAINER, is_new=True),
    Change("processing_class", "transformers 4.46", _write("tokenizer"), "Trainer", is_new=True),
    Change("max_length", "trl 0.16", _write("max_seq_length"), "SFTConfig", is_new=True),
    Change("dtype", "transformers 4.56", _write("torch_dtype"), "Model$|For[A-Z]", is_new=True),
)

IMPORTS = (
    Change(
        "DataCollatorForCompletionOnlyLM",
        "trl 0.19.1",
        "drop that collator, and give SFTTrainer rows with `prompt` and `completion`",
    ),
    Change("ConstantLengthDataset", "trl 0.19.1", "set `packing` in SFTConfig in its place"),
    Change("setup_chat_format", "trl 0.25.1", "set `chat_template_path` in SFTConfig in its place"),
    Change("ORPOTrainer ORPOConfig", "trl 0.28.0", "import `{name}` from trl.experimental.orpo"),
    Change("CPOTrainer CPOConfig", "trl 0.28.0", "import `{name}` from trl.experimental.cpo"),
    Change("GKDTrainer", "trl 0.28.0", "import `{name}` from trl.experimental.gkd"),
    Change(
        "PPOTrainer PPOConfig AutoModelForCausalLMWithValueHead OnlineDPOTrainer",
        "trl 0.28.0",
        "install the trl that the script was written for",
    ),
    Change("set_seed", "trl 0.13.0", "import `{name}` from transformers", "trl"),
    Change("AdamW", "transformers 4.49.0", "import `{name}` from torch.optim", "transformers"),
    Change("AutoModelForVision2Seq", _V4, _write("AutoModelForImageTextToText")),
    Change("AutoModelWithLMHead", _V4, _write("AutoModelForCausalLM")),
    Change("TextDataset LineByLineTextDataset", _V4, "read the text with `datasets.load_dataset`"),
    Change("TRANSFORMERS_CACHE", _V4, "use `huggingface_hub.constants.HF_HUB_CACHE`"),
    Change("HybridCache", _V4, _write("StaticCache")),
    Change("is_torch_tpu_available", "transformers 4.50.3", _write("is_torch_xla_available")),
    Change(
        "transformers.deepspeed",
        "transformers 4.45.2",
        "import from transformers.integrations.deepspeed",
    ),
    Change(
        "prepare_model_for_int8_training", "peft 0.9.0", _write("prepare_model_for_kbit_training")
    ),
)


def change_of(name: str, owner: str, table: tuple[Change, ...] = ARGUMENTS) -> Change | None:
    """`owner` is empty where the message does not name it."""
    fitting = (change for change in table if name in change.names.split())
    if not owner:  # then it is a flag or a key, which no trainer's class takes
        return min(fitting, key=lambda change: "Trainer" in change.owner, default=None)
    return next((change for change in fitting if re.search(change.owner, owner)), None)
