"""The names that one setting has in different trainers, and in their older releases."""

from __future__ import annotations

from collections.abc import Container

# A value follows a name where the other names' values would not do.
_TABLE = """
    model.base_model | base_model | model_name_or_path | model_name | model_id;
    revision_of_model | model_revision | revision;
    model.max_seq_length | sequence_len | cutoff_len | max_length | max_seq_length | max_seq_len;
    model.chat_template | chat_template | template | chat_template_path;
    model.special_tokens | tokens | add_special_tokens | new_special_tokens
        | trainable_token_indices;
    dtype | torch_dtype | training.bf16: true | bf16: true;
    model.attn_implementation: flash_attention_2 | attn_implementation: flash_attention_2
        | flash_attn: fa2 | flash_attention: true | use_flash_attention_2 | use_flash_attn;
    use_peft: true | adapter: lora | finetuning_type: lora | use_lora;
    lora.r | lora_r | lora_rank;
    lora.alpha | lora_alpha;
    lora.dropout | lora_dropout;
    lora.task_type | lora_task_type;
    lora.target_modules | lora_target_modules | lora_target | target_modules;
    lora.modules_to_save | lora_modules_to_save | additional_target | modules_to_save;
    use_dora | peft_use_dora;
    use_rslora | peft_use_rslora;
    quantization.load_in_4bit: true | load_in_4bit: true | quantization_bit: 4 | use_qlora;
    load_in_8bit: true | quantization_bit: 8 | quantization.load_in_4bit: true;
    quantization.bnb_4bit_use_double_quant | use_bnb_nested_quant | double_quantization
        | bnb_4bit_use_double_quant;
    bnb_4bit_quant_type | quantization_type;
    training.per_device_train_batch_size | per_device_train_batch_size | micro_batch_size
        | per_gpu_train_batch_size | batch_size;
    per_device_eval_batch_size | eval_batch_size;
    training.num_train_epochs | num_train_epochs | num_epochs | epochs;
    training.learning_rate | learning_rate | lr;
    training.optim | optim | optimizer;
    training.lr_scheduler_type | lr_scheduler_type | lr_scheduler;
    gradient_checkpointing | activation_checkpointing;
    training.sharding: fsdp | fsdp | fsdp_config;
    eval_strategy | evaluation_strategy;
    adam_epsilon | adam_eps;
    use_cpu | no_cuda;
    use_liger_kernel | enable_liger_kernel | use_liger;
    push_to_hub: true | hub_model_id: OWNER/NAME;
    report_to: wandb | wandb_project: NAME | use_wandb;
    data.sources | dataset_name | dataset | datasets;
    data.eval_split | val_set_size | val_size | test_split_size;
    data.columns | dataset_text_field | dataset_text_column;
    split | train_on_split;
    packing | sample_packing;
    train_on_inputs | train_on_prompt | training.train_on_completions_only: false
        | completion_only_loss: false;
    training.train_on_completions_only | assistant_only_loss | completion_only_loss
        | train_on_inputs: false | train_on_prompt: false;
    dataset_num_proc | preprocessing_num_workers | dataset_processes;
    beta | pref_beta | rl_beta | dpo_beta | orpo_beta;
    pref_loss | dpo_loss;
    pref_ftx | dpo_ftx;
    freeze_trainable_layers | num_layer_trainable;
    freeze_trainable_modules | name_module_trainable;
    image_max_pixels | image_resolution;
    use_kv_cache | use_cache;
    generation_max_new_tokens | eval_table_max_new_tokens;
    jagged_restart_steps | relora_steps;
    jagged_restart_warmup_steps | relora_warmup_steps
"""
_GROUPS = [[name.strip() for name in group.split("|")] for group in _TABLE.split(";")]


def _key(name: str) -> str:
    return name.partition(":")[0]


NAMES = list(dict.fromkeys(_key(name) for group in _GROUPS for name in group if "." not in name))


def synonym(key: str, taken: Container[str]) -> str | None:
    """The same setting among the keys that a trainer takes, perhaps with its value."""
    groups = (group for group in _GROUPS if key in map(_key, group))
    return next((name for group in groups for name in group if _key(name) in taken), None)
