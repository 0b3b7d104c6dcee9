"""The run's own command, observed to its end on a small copy of the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpuready.base.console import say
from gpuready.base.files import hash_file
from gpuready.machine.proofs import Proofs
from gpuready.observe.run import Observation, Observer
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
    plan: RunPlan
    proofs: Proofs

    @cached_property
    def _observer(self) -> Observer | None:
        trainer, plan, model = self.trainer, self.plan, self.trainer.model
        if not (program := trainer.rehearsal(plan, self.proofs.environment.interpreter.executable)):
            return None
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
            hidden=[plan.output_dir.value, trainer.project.root / STATE_FOLDER],
            depends_on=[scans, files] if all(scans) else None,
        )

    @cached_property
    def observation(self) -> Observation | None:
        """None if the trainer has no command for this run."""
        if (observer := self._observer) is None:
            return None
        say(f"Rehearsing the whole run with {self.trainer.title}, on a small copy of the model...")
        targets = self.plan.lora.targets.value if self.plan.lora else ""
        every_layer = isinstance(targets, str) and bool(re.search(r"\d", targets))
        seen = observer.observe(every_layer=every_layer)
        if not every_layer and _may_want_more_layers(seen):
            say("Rehearsing again, with every layer...")
            seen = observer.observe(every_layer=(every_layer := True))
        if seen.world_size > 1 and _blames_other_ranks(seen):
            say("Rehearsing again, as one process...")
            seen = observer.observe(every_layer=every_layer, alone=True)
            seen.record["substituted"].append("the other processes")
        return seen

    def find(self, texts: Sequence[str]) -> Observation | None:
        """No further than the first batch that holds them."""
        observer = self._observer
        return observer.observe(every_layer=True, alone=True, find=texts) if observer else None


def _may_want_more_layers(seen: Observation) -> bool:
    failure, record = seen.record.get("failure"), seen.record
    if failure is None:
        return record.get("has_moved") is False and not record.get("learns_from_rewards")
    return "layers" in record and bool(_WANTS_MORE_LAYERS.search(failure["message"]))


def _blames_other_ranks(seen: Observation) -> bool:
    failure = seen.record.get("failure")
    return bool(failure and re.search("distributed|cuda|pickl", str(failure), re.IGNORECASE))
