"""A project's own checks, named in its recipe."""

from __future__ import annotations

import importlib
import sys

from gpuready.base.errors import UserError
from gpuready.checks.framework import Check
from gpuready.facts import Facts


def named_checks(facts: Facts) -> list[Check[Facts]]:
    recipe = facts.project.loaded and facts.project.loaded.recipe
    return [_load(facts, reference) for reference in recipe.preflight.checks] if recipe else []


def _load(facts: Facts, reference: str) -> Check[Facts]:
    module, _, name = reference.partition(":")
    before = sys.path[:]
    sys.path[:0] = map(str, facts.project.import_path)
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        problem = f"cannot load the check {reference}: {type(error).__name__}: {error}"
        raise UserError(problem, "correct it, or preflight.checks in the recipe") from error
    finally:
        sys.path[:] = before
    if not isinstance(found, Check):
        raise UserError(
            f"{reference} is not a check", 'put @gpuready.check("family.name") above it'
        )
    return found
