"""A stand-in for Unsloth's public API, over transformers and peft. It will not import on a CPU."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
from types import SimpleNamespace
from typing import Any, NoReturn

import peft
import torch
import transformers

from gpuready.workers.observer import script
from gpuready.workers.observer.record import CannotObserve, do_without, settings, wrap
from gpuready.workers.observer.setup import dtype_name
from gpuready.workers.token_store import IGNORED_LABEL

_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# By how a template's name begins: what opens the user's turn and the assistant's, and ends one.
_TURNS = {
    ("chatml", "qwen", "yi-chat"): (
        "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n",
    ),
    ("llama-3", "llama3"): (
        "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>",
    ),
    ("gemma-3", "gemma3", "gemma2", "gemma"): (
        "<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n",
    ),
    ("phi-3",): ("<|user|>\n", "<|assistant|>\n", "<|end|>\n"),
    ("phi-4",): ("<|im_start|>user<|im_sep|>", "<|im_start|>assistant<|im_sep|>", "<|im_end|>"),
    ("zephyr",): ("<|user|>\n", "<|assistant|>\n", None),
    ("mistral", "llama"): ("[INST] ", " [/INST]", None),
    ("alpaca",): ("### Instruction:\n", "### Response:\n", None),
}  # fmt: skip
_ROLES = {"human": "user", "input": "user", "gpt": "assistant", "output": "assistant"}


def _lacking(name: str, *_: Any, **__: Any) -> NoReturn:
    raise CannotObserve(f"our stand-in for Unsloth has no {name}")


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(_lacking, name)


def _has_bf16() -> bool:
    card = settings["card"]
    return (
        card["capability"][0] >= 8
        if card
        else bool(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8)
    )


def _from_pretrained(
    model_name: str, max_seq_length: int = 2048, dtype: Any = None, load_in_4bit: bool = True,
    load_in_8bit: bool = False, full_finetuning: bool = False, **options: Any,
) -> tuple[Any, Any]:  # fmt: skip
    passed = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
    dtype = dtype or (torch.bfloat16 if _has_bf16() else torch.float16)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype, **passed)
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    base.as_loaded[0].update(
        load_in_4bit=load_in_4bit and not (full_finetuning or load_in_8bit),
        load_in_8bit=load_in_8bit, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype_name(dtype), uses_unsloth=True,
    )  # fmt: skip
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, **passed)
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # it finds one that is not the end token
        spare = (str(token) for token in reversed(tokenizer.added_tokens_decoder.values()))
        tokenizer.pad_token = next(
            (t for t in spare if t != tokenizer.eos_token), tokenizer.eos_token
        )
    model.max_seq_length = max_seq_length
    return _with_saving(model), tokenizer


def _get_peft_model(
    model: Any, r: int = 16, target_modules: Any = _TARGETS, lora_alpha: float = 16,
    use_gradient_checkpointing: Any = "unsloth", **options: Any,
) -> Any:  # fmt: skip
    known = inspect.signature(peft.LoraConfig).parameters
    passed = {key: value for key, value in options.items() if key in known and value is not None}
    config = peft.LoraConfig(
        **{"task_type": "CAUSAL_LM"} | passed, r=r, lora_alpha=lora_alpha,
        target_modules=target_modules or _TARGETS,
    )  # fmt: skip
    if use_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return _with_saving(peft.get_peft_model(model, config))


def _with_saving(model: Any) -> Any:
    def save_merged(save_directory: str, tokenizer: Any = None, *_: Any, **options: Any) -> None:
        merges = hasattr(model, "merge_and_unload") and options.get("save_method") != "lora"
        for part in filter(
            None, (copy.deepcopy(model).merge_and_unload() if merges else model, tokenizer)
        ):
            part.save_pretrained(save_directory)

    def save_gguf(save_directory: str, tokenizer: Any = None, *_: Any, **__: Any) -> None:
        do_without("converting to GGUF")
        save_merged(save_directory, tokenizer)

    def push(repo_id: str, *_: Any, token: Any = None, **__: Any) -> None:
        model.push_to_hub(repo_id, token=token or None)

    vars(model).update(
        save_pretrained_merged=save_merged, save_pretrained_gguf=save_gguf,
        push_to_hub_merged=push, push_to_hub_gguf=push, save_lora=model.save_pretrained,
        fast_generate=functools.partial(_lacking, "fast_generate"),
    )  # fmt: skip
    return model


def _get_chat_template(
    tokenizer: Any, chat_template: Any = "chatml", mapping: Any = None, **_: Any
) -> Any:
    if not isinstance(chat_template, str):
        tokenizer.chat_template = chat_template[0]
        return tokenizer
    found = (turns for names, turns in _TURNS.items() if chat_template.startswith(names))
    user, assistant, end = next(found, None) or _lacking(f"template {chat_template}")
    if not mapping and (end or user).strip() in (tokenizer.chat_template or ""):
        return tokenizer
    if end and len(tokenizer.tokenize(end.strip())) > 1:  # it makes that the end token's text
        end = None
    keys = {"role": "role", "content": "content", "assistant": "assistant"} | (mapping or {})
    end = end or tokenizer.eos_token
    opening = f"({assistant!r} if m[{keys['role']!r}] == {keys['assistant']!r} else {user!r})"
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{{{{ {opening} ~ m[{keys['content']!r}] ~ {end!r} }}}}"
        f"{{% endfor %}}{{{{ {assistant!r} if add_generation_prompt }}}}"
    )
    return tokenizer


def _train_on_responses_only(
    trainer: Any, instruction_part: str = "", response_part: str = "", **_: Any
) -> Any:
    if not (instruction_part and response_part):
        _lacking("way to find the parts of a chat by itself")
    script.mark("masking")
    tokenizer = trainer.processing_class

    def masked(row: dict[str, Any]) -> dict[str, Any]:
        labels, text, is_answer = [], "", False
        for token in row["input_ids"]:
            piece = tokenizer.decode([token])
            labels.append(token if is_answer else IGNORED_LABEL)
            text = (text + piece)[-200:]
            if text.rstrip().endswith(response_part.strip()):
                is_answer, labels[-1] = True, IGNORED_LABEL
            elif is_answer and text.endswith(start := instruction_part.strip()):
                count = len(tokenizer.tokenize(start))
                is_answer, labels[-count:] = False, [IGNORED_LABEL] * min(count, len(labels))
        return {"labels": labels}

    trainer.train_dataset = trainer.train_dataset.map(masked)
    if hasattr(trainer.eval_dataset, "map"):
        trainer.eval_dataset = trainer.eval_dataset.map(masked)
    return trainer


def _standardize(dataset: Any, *_: Any, **__: Any) -> Any:
    def turn(message: dict[str, Any]) -> dict[str, Any]:
        role = message.get("role") or message["from"]
        return {
            "role": _ROLES.get(role, role),
            "content": message.get("content", message.get("value")),
        }

    if "conversations" not in dataset.column_names:
        return dataset
    return dataset.map(lambda row: {"conversations": [*map(turn, row["conversations"])]})


def _take_old_arguments(trl: Any, method: str) -> None:
    """Unsloth moves a trainer's old arguments to its config, and drops those that are gone."""
    kind, config = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")

    @wrap(config, "__init__")
    def _(make: Any, *args: Any, **kwargs: Any) -> None:
        if "max_seq_length" in kwargs:
            kwargs["max_length"] = kwargs.pop("max_seq_length")
        make(*args, **kwargs)

    @wrap(kind, "__init__")
    def _(make: Any, *args: Any, **kwargs: Any) -> None:
        names = {"tokenizer": "processing_class", "max_seq_length": "max_length"}
        kwargs = {names.get(key, key): value for key, value in kwargs.items()}
        known, arguments = inspect.signature(make).parameters, kwargs.get("args")
        moved = {key: kwargs.pop(key) for key in list(kwargs) if key not in known}
        if arguments is not None:
            fields = inspect.signature(config).parameters
            if not isinstance(arguments, config):
                own = {key: value for key, value in vars(arguments).items() if key in fields}
                kwargs["args"] = arguments = config(**own)
            vars(arguments).update({key: value for key, value in moved.items() if key in fields})
        make(*args, **kwargs)


def package() -> Any:
    trl = importlib.import_module("trl")
    for method in ("SFT", "DPO", "GRPO"):
        _take_old_arguments(trl, method)

    def arguments(*args: Any, embedding_learning_rate: Any = None, **kwargs: Any) -> Any:
        return trl.SFTConfig(*args, **kwargs)

    loader = _Namespace(
        from_pretrained=_from_pretrained, get_peft_model=_get_peft_model,
        for_inference=lambda model: model.eval(), for_training=lambda model, **_: model.train(),
    )  # fmt: skip
    templates = _Namespace(
        get_chat_template=_get_chat_template, train_on_responses_only=_train_on_responses_only,
        standardize_sharegpt=_standardize, standardize_data_formats=_standardize,
    )  # fmt: skip
    return _Namespace(
        **vars(templates), chat_templates=templates, FastLanguageModel=loader, FastModel=loader,
        FastVisionModel=_Namespace(), is_bfloat16_supported=_has_bf16, is_bf16_supported=_has_bf16,
        UnslothTrainer=trl.SFTTrainer, UnslothTrainingArguments=arguments, __version__="0",
        unsloth_train=lambda trainer, *args, **kwargs: trainer.train(*args, **kwargs),
        PatchDPOTrainer=lambda: None, PatchFastRL=lambda *_, **__: None,
    )  # fmt: skip
