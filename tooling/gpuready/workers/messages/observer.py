"""What the observer is told, and what it records of the program that it runs in."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from gpuready.workers.protocol import Error

VARIABLE = "GPUREADY_OBSERVER"  # holds the path of a file with the `Settings`
CELL = ".ipynb:cell "  # in the name under which a notebook's cell is compiled
NO_TOKEN = "hf_" + "0" * 34  # for a script that wants one, on a machine that has none
# Each is a script, first on PATH, that starts `programs` with its name.
PROGRAMS = (
    "pip", "pip3", "uv", "conda", "mamba", "apt", "apt-get", "sudo", "nvidia-smi", "deepspeed",
    "srun", "wandb",
)  # fmt: skip

Stage = Literal[
    "starting", "loading the model", "reading the batches", "the first step", "a later step",
    "the first evaluation", "the first checkpoint", "resuming", "the last step",
    "loading the best model", "the final save", "the push", "the code after training", "the end",
]  # fmt: skip
Line = tuple[str, int]  # of a file or a cell


class Card(TypedDict):
    name: str
    capability: tuple[int, int]
    memory: int
    count: int


class Settings(TypedDict):
    scratch: str  # for the small models, and for each process's `Record`
    root: str | None  # under which lies the user's own code, if that is to be followed
    gives_plan: bool  # record all the settings, and load each model in the types that it asks for
    stands_in: bool  # this CPU stands in for a GPU
    card: Card | None  # what the user's own code is then told that it has
    every_layer: bool  # the small copy is as deep as the model
    names: list[str]  # by which the program may ask for the base model
    shapes: dict[str, tuple[int, ...]]  # of its real weights
    result: str | None  # where the trained model is saved, from the output folder; None is anywhere
    held_out: int  # stop once this many of the eval examples are recorded
    find: list[str] | int  # stop at the example that holds these texts, or that has this number


class Example(TypedDict):
    input_ids: list[int]
    labels: list[int]
    parts: list[tuple[str, str]]  # context or trained, with its text


class Batches(TypedDict):
    """Of one epoch of the real dataloader, or of all the batches of a loop."""

    share: float  # of them that was read; 0 for a part of a stream
    examples: int
    lengths: dict[int, int]  # how many sequences have each length, after packing
    widths: list[int]  # that batches have, with their padding
    padding: int
    trained_tokens: int | None  # None if the batches have no labels
    untrained: int  # examples with no trained token
    unended: int  # examples whose trained tokens do not end in a special token
    masked_ends: int  # those of them that have an end token next, which is not trained
    earlier_ends: int  # those of them that train an end token further back
    end_tokens: dict[int, str]
    eos: str | None
    pads_with_eos: bool
    unembedded: list[str]  # tokens whose ids are past the embedding's last row
    embedding_rows: int
    found: list[Example]


class Evaluated(TypedDict):
    """The evaluation that keeps the most."""

    rows: int
    width: int
    kept_bytes: float  # for each token, until its end
    keeps_logits: bool


class Saved(TypedDict, total=False):
    """What is wrong with the result, loaded as its user will load it."""

    is_absent: bool  # from where it was to be saved
    is_unsaved: bool  # the program never asked to save it
    is_unread: bool  # it was saved or pushed in a way that we cannot load
    is_adapter: bool
    error: str
    new_tokens: int  # rows that the base's embedding must gain before it loads
    lost: list[str]  # trained weights that it does not hold
    unseen_prompt: str  # what its template puts before an answer, and no trained example has
    fitting_templates: list[str]


class HeldOut(TypedDict):
    examples: list[tuple[int, list[int], list[int]]]  # each one's number, tokens and labels
    available: int
    leaked: int | None  # None if the training set is a stream


class Training(TypedDict, total=False):
    held_out: HeldOut
    values: dict[str, Any]  # each setting as the program gave it, by the libraries' name for it
    lines: dict[str, Line]  # where the user's own code gave it, or made the thing of that name
    batches: Batches
    evaluated: Evaluated
    steps: int
    step: int  # the last that began
    losses: list[float]
    constant_rewards: list[tuple[str, Line]]  # only if it learns from rewards
    has_moved: bool  # only once it has ended
    resume_failure: Failure
    saved: Saved


class Failure(TypedDict):
    error: Error
    message: str  # all of it
    traceback: str
    place: str  # the innermost frame
    line: Line | None  # the innermost of the user's own code
    source: str  # of that line
    keywords: dict[str, int]  # of the calls there, with their own lines
    stage: Stage
    is_ours: bool  # the observer itself raised it
    may_be_chance: bool  # it can follow from a random model's numbers or text


class Record(TypedDict, total=False):
    stage: Stage  # the last that began
    reached: list[Stage]  # those that ended well
    substituted: list[str]
    layers: int
    rows_read: tuple[int, int]  # and how many there are, if only a sample was prepared
    trainings: list[Training]
    failure: Failure
    swallowed: list[Failure]  # that the user's own code caught, the latest last
    inputs: list[str]  # the user's files that it read
    unreached: dict[str, list[tuple[int, int]]]  # the first and last line of each such statement
    deletes: list[Line]  # at which it removes a file that was there before
    imports: dict[str, Line]  # of the user's own code, by module
    unseeded_split: Line  # at which it holds out rows at random
    installs: list[str]  # what it asked pip for


def world_variables(processes: int, world_size: int) -> dict[str, str]:
    """For the one process that stands for them all."""
    return {
        "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(processes), "RANK": "0",
        "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0",
    }  # fmt: skip
