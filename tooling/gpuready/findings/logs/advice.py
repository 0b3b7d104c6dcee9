"""A remedy that fits what the log says of the run: its settings, stage and checkpoints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from gpuready.findings.codes import CODES
from gpuready.findings.logs.cause import Diagnosis
from gpuready.findings.logs.log import Log
from gpuready.findings.logs.settings import Settings
from gpuready.findings.signatures import UNKNOWN
from gpuready.findings.signatures.frames import last_own, raised_in

_OUT_OF_MEMORY = ("run.out-of-memory", "run.fragmented")
# The functions in a traceback that tell what the run was doing. The first that fits counts.
_STAGES = {
    "evaluation": "evaluation_loop|prediction_step|nested_concat|validation_step",
    "generation": "generate|_sample",
    "loading": "from_pretrained|_load_pretrained_model|_move_model_to_device|_apply"
    "|prepare_model_for_kbit_training",
    "optimizer": r"_init_group|_(?:multi|single)_tensor_adamw?|initialize_optimizer_states",
}
_FIXED = {
    "gpu.busy": "stop what `nvidia-smi` shows to be using the GPU, or choose another with"
    " CUDA_VISIBLE_DEVICES",
    "run.too-many-ranks": "load the model on each rank's own GPU, with"
    ' `device_map={"": int(os.environ["LOCAL_RANK"])}`, and start one rank for each GPU',
}


class Advice:
    def __init__(self, diagnosis: Diagnosis, logs: Sequence[Log]):
        self._diagnosis, self._courses = diagnosis, [log.course for log in logs]
        self._settings = Settings.of_all(log.settings for log in logs)
        functions = [frame.function.rpartition(".")[2] for frame in diagnosis.root.frames]
        stages = (
            s for s, names in _STAGES.items() if any(re.fullmatch(names, f) for f in functions)
        )
        self._stage = next(stages, None)

    @property
    def outranks_config(self) -> bool:
        """A smaller training batch, or resuming, would not help."""
        if self._diagnosis.code == "run.interrupted":
            return self._has_nothing_to_resume
        return self._diagnosis.code == "run.out-of-memory" and self._stage is not None

    def text(self, keys: Mapping[str, str] | None = None) -> str:
        """`keys` is a plan's."""
        code = self._diagnosis.code
        if own := self._diagnosis.fix({**(keys or {}), "resume": self._resume()}):
            return own + self._versions(own)
        if code == "run.fragmented" and not self._settings.value("expandable"):
            return "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the run starts"
        if code in _OUT_OF_MEMORY:
            return self._less_memory()
        if code == "run.diverged":
            return self._steadier()
        if code == UNKNOWN:
            frames = self._diagnosis.root.frames
            own_frame, library = last_own(frames), raised_in(frames)
            if own_frame and library:
                return (
                    f"start from that error, which {library} raised under the call at {own_frame}"
                )
            return "start from that line; `gpuready preflight` may find what led to it"
        return _FIXED.get(code) or CODES[code].remedy

    def _versions(self, remedy: str) -> str:
        if not self._diagnosis.code.startswith(("stack.", "torch.", "model.too-new")):
            return ""
        versions = self._settings.versions.items()
        named = [f"{name} {v}" for name, v in versions if re.search(rf"\b{name}\b", remedy)]
        return f"; the log shows {' and '.join(named)}" if named else ""

    @property
    def _has_nothing_to_resume(self) -> bool:
        """An empty stream says nothing, so the log must show that the run had hardly begun."""
        if any(course.checkpoint or course.steps > 1 for course in self._courses):
            return False
        counts = [course.count.done for course in self._courses if course.count]
        return max(counts) <= 1 if counts else any(course.moved_at for course in self._courses)

    def _resume(self) -> str:
        if saved := next(filter(None, (course.checkpoint for course in self._courses)), None):
            return f"resume from {saved}"
        if self._has_nothing_to_resume:
            return "start it again: it stopped before its second step"
        if not any(course.has_trained for course in self._courses):
            return "start it again; the log shows no step and no checkpoint"
        return "resume from the last checkpoint, if it saved one: the log names none"

    def _less_memory(self) -> str:
        value, memory = self._settings.value, self._diagnosis.memory
        four_bits = [] if value("four_bits") else ["load the model in 4 bits"]
        larger = ["shard it over more GPUs with FSDP or ZeRO-3", "use a larger GPU"]
        if self._stage == "evaluation":
            return (
                "it ran out while evaluating: lower per_device_eval_batch_size, and with"
                " compute_metrics also set eval_accumulation_steps"
            )
        if self._stage == "generation":
            return "it ran out while generating: generate fewer or shorter answers at a time"
        if self._stage == "loading":
            return f"it ran out on the weights, before any batch: {_either(four_bits + larger)}"
        if self._stage == "optimizer":
            changes = ["use an 8-bit optimizer"] + ["train a LoRA adapter"] * (not value("adapter"))
            return f"it ran out on the optimizer's state: {_either(changes + larger[:1])}"
        changes = self._smaller_batches()
        if not (memory and memory.wanted > memory.total):  # or else only its own size matters
            if not value("checkpointing"):
                changes.insert(0, "turn on gradient checkpointing")
            changes += four_bits
        done = "gradient checkpointing is on already, so " if value("checkpointing") else ""
        return f"{done}{_either(changes)}; `gpuready preflight` finds which would fit"

    def _smaller_batches(self) -> list[str]:
        batch, steps, length = map(self._settings.stated.get, ("batch", "accumulation", "length"))
        changes = []
        if not batch:
            changes.append("use smaller batches with more accumulation")
        elif batch.value > 1:
            more = f"{steps.key.lower()} to {steps.value * 2}" if steps else "the accumulation"
            halved = f"from {batch.value} to {batch.value // 2}"
            changes.append(f"lower {batch.key.lower()} {halved} and raise {more}")
        shorter = f"lower {length.key} from {length.value}" if length else "shorten the rows"
        return [*changes, shorter]

    def _steadier(self) -> str:
        value = self._settings.value
        if value("fp16"):
            return "the run is in fp16: use bf16 or float32, or lower the learning rate"
        if value("bf16") or value("fp16") is not None:
            return "lower the learning rate, and look for rows that have no trained token"
        return "lower the learning rate; if the run is in fp16, use bf16 or float32"


def _either(changes: Sequence[str]) -> str:
    *first, last = changes
    return f"{', '.join(first)}, or {last}" if first else last
