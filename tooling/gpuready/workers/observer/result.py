"""Did the weights move, and does what was saved give them back on the plain base model?"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpuready.workers.messages.observer import Example, Saved
from gpuready.workers.observer import models
from gpuready.workers.observer.record import begin, note, record, settings
from gpuready.workers.protocol import explain

_SAMPLED = 4096  # numbers of each tensor
_ROUNDING = 0.02  # of a tensor's length, which saving it in bf16 stays within
_ASKED, _ANSWERED = "\ue000", "\ue001"

Samples = dict[str, tuple[Any, Any]]  # each tensor's shape, and some of its numbers


def _sample(tensor: Any) -> tuple[Any, Any]:
    tensor = getattr(tensor, "to_local", lambda: tensor)()  # FSDP on one rank
    numbers = tensor.detach().flatten()
    return tensor.shape, numbers[:: len(numbers) // _SAMPLED + 1].float().cpu().clone()


def sample_weights(model: Any) -> Samples:
    return {name: _sample(p) for name, p in model.named_parameters() if p.requires_grad}


class Result:
    def __init__(self, trainer: Any, base: Any, history: list[Samples], examples: list[Example]):
        """`history` has the weights before training, and at each evaluation."""
        self._kind, self._examples = type(base), examples
        self._rows = base.get_input_embeddings().weight.shape[0]
        self._name = base.name_or_path
        self._labels = base.config.num_labels
        self._folder = Path(trainer.args.output_dir, settings["result"]).absolute()
        before, *evaluated = history
        # The best of those that were evaluated may be saved in place of the last.
        self._trained = {
            name: [sample, *(weights[name] for weights in evaluated if name in weights)]
            for name, sample in sample_weights(trainer.model).items()
            if name not in before or not sample[1].equal(before[name][1])
        }
        self.has_moved = bool(self._trained)

    def judge(self) -> None:
        """As the program exits, when it has saved all that it will."""
        if "failure" in record:
            return
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # no thread can start now
        saved: Saved = {}
        try:
            loaded = self._load(saved)
        except Exception as error:
            saved["error"] = explain(error)
        else:
            saved["is_absent"] = loaded is None
            saved["lost"] = self._lost(loaded) if loaded else []
            self._compare_prompts(saved)
        note(saved=saved)
        begin("the end")

    def _load(self, saved: Saved) -> Any | None:
        if not (self._folder / "adapter_config.json").exists():
            has_weights = any(self._folder.glob("*model*.safetensors")) or any(
                self._folder.glob("*model*.bin")
            )
            return self._kind.from_pretrained(self._folder) if has_weights else None
        import peft

        plain = (models.copies.get(self._name) or next(iter(models.copies.values()))).folder
        base = self._kind.from_pretrained(plain, num_labels=self._labels)
        if (rows := base.get_input_embeddings().weight.shape[0]) != self._rows:
            saved["new_tokens"] = self._rows - rows
            base.resize_token_embeddings(self._rows, mean_resizing=False)
        return peft.PeftModel.from_pretrained(base, str(self._folder))

    def _lost(self, loaded: Any) -> list[str]:
        """By value, since names gain and lose prefixes. A head may have a file of its own."""
        from safetensors.torch import load_file

        starts = [config.init_lora_weights for config in getattr(loaded, "peft_config", {}).values()
                  if hasattr(config, "init_lora_weights")]  # fmt: skip
        if any(start not in (True, False, "gaussian") for start in starts):
            return []  # PiSSA and its like convert the adapter as they save it
        heads = (load_file(file).values() for file in self._folder.glob("*head*.safetensors"))
        held = [*map(_sample, loaded.parameters()), *(_sample(t) for head in heads for t in head)]
        return [
            name
            for name, samples in self._trained.items()
            if not any(_is_among(sample, held) for sample in samples)
        ]

    def _compare_prompts(self, saved: Saved) -> None:
        """What a server puts between a question and its answer must be what was trained."""
        import transformers

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder)
            asked = [{"role": "user", "content": _ASKED}]
            prompt = tokenizer.apply_chat_template(
                asked, tokenize=False, add_generation_prompt=True
            )
            whole = tokenizer.apply_chat_template(
                [*asked, {"role": "assistant", "content": _ANSWERED}], tokenize=False
            )
        except Exception:  # it has no tokenizer, or no template that takes such a chat
            return
        opening, _, between = os.path.commonprefix([prompt, whole]).partition(_ASKED)
        between = between.partition("<think>")[0]
        texts = ["".join(text for _, text in example["parts"]) for example in self._examples]
        if texts and not any(_squeezed(between) in _squeezed(text) for text in texts):
            saved["unseen_prompt"] = between.strip()
            saved["fitting_templates"] = _fitting_templates(opening, between)


def _is_among(sample: tuple[Any, Any], others: Iterable[tuple[Any, Any]]) -> bool:
    shape, numbers = sample
    limit = _ROUNDING * numbers.norm()
    return any(other == shape and (theirs - numbers).norm() <= limit for other, theirs in others)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _fitting_templates(opening: str, between: str) -> list[str]:
    """LLaMA-Factory's names for this format, the closest first."""
    templates = getattr(sys.modules.get("llamafactory.data.template"), "TEMPLATES", {})
    fitting = [
        (-len(template.default_system), name)
        for name, template in templates.items()
        if template.default_system in opening
        if any(_squeezed(between) in _squeezed(str(slot)) for slot in template.format_user.slots)
    ]
    return [name for _, name in sorted(fitting)]
