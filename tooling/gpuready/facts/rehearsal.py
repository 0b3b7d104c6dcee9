"""The run's own command, observed to its end on a small copy of the model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from gpuready.base.files import hash_file
from gpuready.machine.proofs import Proofs
from gpuready.observe.observation import Observation
from gpuready.observe.run import Observer, Program
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import RunPlan
from gpuready.project import STATE_FOLDER
from gpuready.trainers.trainer import Trainer

# What a setting that names a layer by its number says on a copy that lacks that layer.
_WANTS_MORE_LAYERS = re.compile(
    r"out of range|not found in the base model|No modules were targeted|layers_to_transform"
    r"|does not require grad|empty parameter list|num_layers|trainable_layers|No trainable"
)


@dataclass(frozen=True)
class Rehearsal:
    trainer: Trainer
    plan: RunPlan | None  # None for a command of the user's own
    hardware: Hardware
    proofs: Proofs

    @cached_property
    def _observer(self) -> Observer | None:
        trainer, plan = self.trainer, self.plan
        state = trainer.project.root / STATE_FOLDER
        if plan is None:
            own = Program(trainer.project.words, result=None, is_as_typed=True)
            hardware, proofs, title = self.hardware, self.proofs, trainer.title
            return Observer(own, hardware, proofs, hidden=[state], title=title, gives_plan=True)
        if not (program := trainer.rehearsal(plan, self.proofs.environment.interpreter.executable)):
            return None
        model = trainer.model
        # Each scan that is kept has a name that changes with the data and the config.
        scans = [scan.folder for scan in trainer.scan(plan).scans]
        files = [
            hash_file(file)
            for file in sorted(model.folder.iterdir())
            if file.suffix in (".json", ".jinja", ".model", ".txt") and file.is_file()
        ]
        return Observer(
            program,
            plan.hardware,
            self.proofs,
            [plan.base_model.value, str(model.folder)],
            {} if "quantization_config" in model.config else model.weights.shapes,
            hidden=[plan.output_dir.value, state],
            title=trainer.title,
            depends_on=[scans, files] if all(scans) else None,
        )

    @property
    def may_write_anywhere(self) -> bool:
        """Then only the kernel can keep it from the user's files."""
        return bool(self._observer and self._observer.program.is_as_typed)

    @cached_property
    def observation(self) -> Observation | None:
        """None if the trainer has no command for this run."""
        if (observer := self._observer) is None:
            return None
        if self.plan is None:  # its code may name any layer
            return observer.observe(every_layer=True)
        targets = self.plan.lora.targets.value if self.plan.lora else ""
        every_layer = isinstance(targets, str) and bool(re.search(r"\d", targets))
        seen = observer.observe(every_layer=every_layer)
        if not every_layer and _may_want_more_layers(seen):
            seen = observer.observe(every_layer=(every_layer := True))
        if seen.world_size > 1 and _blames_other_ranks(seen):
            seen = observer.observe(every_layer=every_layer, alone=True)
            seen.record["substituted"].append("the other processes")
        return seen

    def find(self, wanted: list[str] | int) -> Observation | None:
        """No further than the example that holds these texts, or has this number."""
        observer = self._observer
        return observer.observe(every_layer=True, alone=True, find=wanted) if observer else None

    def held_out(self, most: int) -> Observation | None:
        """No further than the start of its first training."""
        if (observer := self._observer) is None:
            return None
        seen = observer.observe(every_layer=True, alone=True, find=1, held_out=most)
        vars(self)["observation"] = seen  # from which a command gets its plan
        return seen


def _may_want_more_layers(seen: Observation) -> bool:
    failure, record = seen.record.get("failure"), seen.record
    if failure is None:
        return any(
            t.get("has_moved") is False and "constant_rewards" not in t for t in seen.trainings
        )
    return "layers" in record and bool(_WANTS_MORE_LAYERS.search(failure["message"]))


def _blames_other_ranks(seen: Observation) -> bool:
    failure = seen.record.get("failure")
    return bool(failure and re.search("distributed|cuda|pickl", str(failure), re.IGNORECASE))
