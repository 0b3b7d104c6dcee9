"""What the observer is told, and what it records of the program that it runs in."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpuready.workers.protocol import Error

VARIABLE = "GPUREADY_OBSERVER"  # holds the path of a file with the `Settings`

Stage = Literal[
    "starting", "loading the model", "reading the batches", "the first step", "a later step",
    "the first evaluation", "the first checkpoint", "resuming", "the last step",
    "loading the best model", "the final save", "the push", "the end",
]  # fmt: skip


class Settings(TypedDict):
    scratch: str  # for the small models, and for each process's `Record`
    stands_in: bool  # this CPU stands in for a GPU
    world_size: int
    every_layer: bool  # the small copy is as deep as the model
    names: list[str]  # by which the program may ask for the base model
    shapes: dict[str, tuple[int, ...]]  # of its real weights
    result: str  # where the trained model is saved, from the output folder
    find: list[str]  # if given, stop once the example that holds these texts has been found


class Example(TypedDict):
    input_ids: list[int]
    labels: list[int]
    parts: list[tuple[str, str]]  # context or trained, with its text


class Batches(TypedDict):
    """Of one epoch of the real dataloader."""

    is_whole: bool
    examples: int
    lengths: dict[int, int]  # how many sequences have each length, after packing
    padding: int
    trained_tokens: int | None  # None if the batches have no labels
    untrained: int  # examples with no trained token
    unended: int  # examples whose trained tokens do not end in a special token
    end_tokens: dict[int, str]
    stop_ids: list[int]
    largest_id: int
    embedding_rows: int
    found: list[Example]


class Saved(TypedDict, total=False):
    """What is wrong with the result, loaded as its user will load it."""

    is_absent: bool
    error: str
    new_tokens: int  # rows that the base's embedding must gain before it loads
    lost: list[str]  # trained weights that it does not hold
    unseen_prompt: str  # what its template puts before an answer, and no trained example has
    fitting_templates: list[str]


class Failure(TypedDict):
    error: Error
    message: str  # all of it
    place: str  # the innermost frame
    is_ours: bool  # the observer itself raised it


class Record(TypedDict, total=False):
    stage: Stage  # the last that began
    reached: list[Stage]  # those that ended well
    substituted: list[str]
    layers: int
    rows_read: tuple[int, int]  # and how many there are, if the dataset was cut short
    batches: Batches
    steps: int
    step: int  # the last that began
    losses: list[float]
    learns_from_rewards: bool
    has_moved: bool
    resume_error: str
    saved: Saved
    failure: Failure
    inputs: list[str]  # the user's files that it read
