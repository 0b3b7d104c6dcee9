"""What a run reads: its model, its tokenizer and its data. Each is opened once, on first use."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuready.base.errors import UserError
from gpuready.project import Project

if TYPE_CHECKING:
    from gpuready.data.scan import Scans
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.trainers.trainer import Trainer


class Inputs:
    def __init__(self, project: Project, *, offline: bool = False, trainer: Trainer | None = None):
        """`trainer` is another than ours, if the project's config is for one."""
        self.project, self._offline, self._trainer = project, offline, trainer

    @cached_property
    def model(self) -> ModelFiles:
        from gpuready.model.files import open_model

        trainer = self._trainer
        name = trainer.base_model if trainer else self.project.require_recipe().model.base_model
        revision = trainer.revision if trainer else None
        return open_model(self.project, name, offline=self._offline, revision=revision)

    def model_config(self) -> dict[str, Any]:
        """Empty if the model cannot be had, which its own check reports."""
        try:
            return self.model.config
        except UserError:
            return {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from gpuready.model.tokenizer import Tokenizer

        if self._trainer is None:
            return Tokenizer.of_recipe(self.project, self.model.folder)
        if (name := self._trainer.tokenizer_name) is None:
            return Tokenizer(self.model.folder)
        if (folder := self.project.resolve(name)).is_dir():
            return Tokenizer(folder)
        from gpuready.model.files import open_model

        return Tokenizer(open_model(self.project, name, offline=self._offline).folder)

    @cached_property
    def scans(self) -> Scans:
        from gpuready.data.scan import scan_recipe

        return scan_recipe(self.project, self._usable_tokenizer())

    def is_plain_text(self) -> bool:
        """Whether the data has documents and no conversations. False if it cannot be read."""
        from gpuready.data.guess import begin_with_documents
        from gpuready.data.outputs import Outputs

        try:
            data = self.project.require_recipe().data
            if not Outputs.of(self.project, data).train.is_file():
                return begin_with_documents(self.project, data)
            summaries = [scan.summary for scan in self.scans.both]
        except (UserError, OSError):
            return False
        return any(s.documents for s in summaries) and not any(s.chats for s in summaries)

    def _usable_tokenizer(self) -> Tokenizer | None:
        """The rows can be checked in part even when the model cannot be had."""
        try:
            return self.tokenizer if self.tokenizer.fingerprint else None
        except UserError:
            return None
