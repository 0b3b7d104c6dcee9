"""Did the weights move, and does what was saved give them back on the plain base model?"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpuready.workers.messages.observer import Example, Saved
from gpuready.workers.observer import models, saves
from gpuready.workers.observer.record import begin, note_training, record, settings
from gpuready.workers.observer.steps import Library
from gpuready.workers.protocol import explain

_SAMPLED = 4096  # numbers of each tensor
_ROUNDING = 0.02  # of a tensor's length, which saving it in bf16 stays within
_ADAPTER = "adapter_config.json"
_ASKED, _ANSWERED = "\ue000", "\ue001"

Samples = dict[str, tuple[Any, Any]]  # each tensor's shape, and some of its numbers


def _sample(tensor: Any) -> tuple[Any, Any]:
    tensor = getattr(tensor, "to_local", lambda: tensor)()  # FSDP on one rank
    numbers = tensor.detach().flatten()
    return tensor.shape, numbers[:: len(numbers) // _SAMPLED + 1].float().cpu().clone()


def sample_weights(model: Any) -> Samples:
    return {name: _sample(p) for name, p in model.named_parameters() if p.requires_grad}


def moved(before: Samples, after: Samples) -> list[str]:
    return [
        name for name in after if name not in before or not after[name][1].equal(before[name][1])
    ]


class Result:
    """Of a training that has just ended. It is judged as the program exits."""

    def __init__(self, base: Any, history: list[Samples], examples: list[Example], output: str):
        """`history` has the weights before training, at each evaluation, and after it."""
        self._kind, self._examples = type(base), examples
        self._rows = base.get_input_embeddings().weight.shape[0]
        self._name, self._labels = base.name_or_path, base.config.num_labels
        self._output = self._folder = Path(output, settings["result"] or "").absolute()
        self._training, self._number = record["trainings"][-1], len(record["trainings"])
        self._has_adapter = bool(self._training["values"].get("peft_type"))
        # The best of those that were evaluated may be saved in place of the last.
        self._trained = {
            name: [weights[name] for weights in history[1:] if name in weights]
            for name in moved(history[0], history[-1])
        }
        self._initial = history[0]
        note_training(has_moved=bool(self._trained))
        begin("the code after training" if "train" in self._training["lines"] else "the final save")
        _results.append(self)

    def judge(self) -> None:
        saved: Saved = {}
        try:
            if settings["result"] is not None or self._find(saved):
                Library.running(self._compare, saved)
        except Exception as error:
            saved["error"] = explain(error)
        self._training["saved"] = saved

    def _find(self, saved: Saved) -> bool:
        """The last model that a script saved, an adapter first; or else its last checkpoint."""
        own = [path for path, trainings in reversed(saves.saved) if trainings >= self._number]
        latest = [path for path, trainings in reversed(saves.saved) if trainings == self._number]
        checkpoints = self._output.glob(f"checkpoint-{self._training.get('step')}")
        whole = [folder for folder in latest or checkpoints if _holds_a_model(folder)]
        if whole:
            self._folder = max(whole, key=lambda folder: (folder / _ADAPTER).exists())
        else:
            saved["is_unread" if own else "is_unsaved"] = True
        return bool(whole)

    def _compare(self, saved: Saved) -> None:
        if not _holds_a_model(self._folder):
            saved["is_absent"] = True
        elif (self._folder / _ADAPTER).exists():
            saved["is_adapter"] = True
            saved["lost"] = self._lost(self._adapters_tensors(saved))
        else:
            loaded, loading = self._kind.from_pretrained(self._folder, output_loading_info=True)
            # A merged adapter has no weights of its own to look for.
            missing = sorted(loading["missing_keys"])
            saved["lost"] = missing if self._has_adapter else self._lost(loaded.parameters())
        self._compare_prompts(saved)

    def _adapters_tensors(self, saved: Saved) -> list[Any] | None:
        """None if it is converted as it is saved, as PiSSA and its like are."""
        import peft

        # Our own trainer loads the base from its folder, and then gives it the recipe's name.
        names = settings["names"] if self._name in settings["names"] else [self._name]
        plain = next((models.copies[n].folder for n in names if n in models.copies), self._name)
        base = self._kind.from_pretrained(plain, num_labels=self._labels)
        if (rows := base.get_input_embeddings().weight.shape[0]) != self._rows:
            saved["new_tokens"] = self._rows - rows
            base.resize_token_embeddings(self._rows, mean_resizing=False)
        # A few steps hardly move a weight, so the base's own would pass for the trained ones.
        files = {path.name for path, _ in saves.saved if path.is_file()} - {"training_args.bin"}
        of_base = set() if files else set(base.parameters())  # a file of its own may hold those
        loaded = peft.PeftModel.from_pretrained(base, str(self._folder))
        starts = (getattr(c, "init_lora_weights", True) for c in loaded.peft_config.values())
        if any(start not in (True, False, "gaussian") for start in starts):
            return None
        stored = peft.utils.load_peft_weights(str(self._folder), device="cpu").values()
        return [*stored, *(weight for weight in loaded.parameters() if weight not in of_base)]

    def _lost(self, tensors: Iterable[Any] | None) -> list[str]:
        """By value, since names gain and lose prefixes. A head may have a file of its own."""
        from safetensors.torch import load_file

        if tensors is None:
            return []
        heads = (load_file(file).values() for file in self._folder.glob("*head*.safetensors"))
        held = [*map(_sample, tensors), *(_sample(t) for head in heads for t in head)]
        return [
            name
            for name, samples in self._trained.items()
            if not any(_is_among(sample, held, self._initial.get(name)) for sample in samples)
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


_results: list[Result] = []


@atexit.register
def _judge_all() -> None:
    """As the program exits, when it has saved all that it will."""
    if _results and "failure" not in record:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # no thread can start now
        sys.settrace(None)
        for result in _results:
            result.judge()
        begin("the end")


def _holds_a_model(folder: Path) -> bool:
    is_described = any((folder / name).is_file() for name in (_ADAPTER, "config.json"))
    return is_described and any(
        any(folder.glob(f"*model*.{end}")) for end in ("safetensors", "bin")
    )


def _is_among(
    sample: tuple[Any, Any], others: Iterable[tuple[Any, Any]], initial: tuple[Any, Any] | None
) -> bool:
    shape, numbers = sample
    alike = (theirs for other, theirs in others if other == shape)
    nearest = min(alike, key=lambda theirs: (theirs - numbers).norm(), default=None)
    if nearest is None or (nearest - numbers).norm() > _ROUNDING * numbers.norm():
        return False
    # It is the untrained weight, unless rounding the trained one gives that too.
    is_initial = initial is not None and initial[1].equal(nearest)
    rounded = (numbers, numbers.half().float(), numbers.bfloat16().float())
    return not is_initial or any(map(nearest.equal, rounded))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _fitting_templates(opening: str, between: str) -> list[str]:
    """LLaMA-Factory's names for this format, the closest first."""
    templates = getattr(sys.modules.get("llamafactory.data.template"), "TEMPLATES", {})
    fitting = [
        (-len(template.default_system), name)
        for name, template in templates.items()
        if template.default_system.rstrip(".") in opening
        if any(_squeezed(between) in _squeezed(str(slot)) for slot in template.format_user.slots)
    ]
    return [name for _, name in sorted(fitting)]
