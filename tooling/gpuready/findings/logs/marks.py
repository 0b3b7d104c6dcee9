"""The lines that give a log its shape, whatever went wrong. The patterns are RE2's."""

from __future__ import annotations

import functools
from enum import Enum

from gpuready.findings.logs import settings
from gpuready.findings.signatures import Patterns

LOSS = r"""loss(?:_step)?['"]? *[:= ] *['"]?(?:(?:tensor|np\.float\d\d)\()?"""
EVAL_LOSS = r"\b(?:eval|val|valid|validation)[_/ -](?:[\w-]{1,30}[_/])?" + LOSS


class Mark(Enum):
    LOSS = LOSS + r"-?(?:[1-9]|0\.0*[1-9])"
    ODD_LOSS = LOSS + r"-?(?:nan|inf\b|0(?:\.0*)?(?:[^\d.]|$))"
    EVAL_LOSS = EVAL_LOSS + r"-?(?:nan|\d)"
    # A trainer's own word: that of transformers and all built on it, Lightning, verl and others.
    FINISHED = (
        r"train_runtime|\* train metrics \*|`Trainer.fit` stopped|Final validation metrics"
        r"|Saved final weights|\[after training is done\]|done training in \d"
    )
    EXITED = r"exits successfully|exited with code 0|^Successfully completed\.$"
    SAYS_FINISHED = (
        r"(?:train(?:ing)?|tuning|finetune|sft|[dp]po|grpo)(?: run| job| process| loop)?"
        r" (?:is |has |was |has been |successfully )?(?:complete|finish|done\b|ended|succe)"
        r"|(?:finish(?:ed)?|completed|done|end of)(?: the| with)? (?:train|fine)"
        r"|total training time\W+\d|early stopping(?: triggered| at| after|[.!]*$)"
        r"|stopping early|(?:训练|訓練|微调)(?:已|全部|成功)?(?:完成|结束|完毕)"
        r"|(?:학습|훈련)(?:이)? ?완료"
        r"|学習(?:が)?完了|(?:treinamento|entrenamiento) (?:conclu|complet|finaliz|termin)"
        r"|nement termin|training (?:abgeschlossen|beendet)|бучение заверш"
    )
    SAVED = r"\b(?:saved|wrote|written|pushed)\b|保存"
    # These end a loop that has shown its training, and prove nothing alone.
    CLOSED = (
        r"(?:^|[^\w ] *)(?:all )?(?:done|finished|completed?)\b|(?:completed|finished) successfully"
        r"|(?:run|job|script|experiment|pipeline) (?:is |has |was )?(?:complete|finish|done\b)"
        r"|exit (?:code|status):? 0|\bfinal (?:\w+[ _]){0,2}(?:loss|acc|result|metric|model|eval)"
        r"|\b(?:test|val|validation|eval)[ _](?:set )?(?:acc\w*|f1|score|results?|perplexity)\W+\d"
        r"|training (?:time|took)\W+\d"
        r"|\bsaving (?:the )?(?:final |lora )?(?:model|adapter)|total time|^wandb: Find logs at"
    )
    CHECKPOINT = r"(?:saving|saved?)(?: \w+){0,4}:? \S*(?:checkpoint-|global_step_?)\d"
    # How a run begins: what each launch prints once, what leads up to training, and the rest.
    LAUNCH = (
        r"^nohup: (?:ignoring|appending)|Setting OMP_NUM_THREADS environment variable for each"
        r"|runner\.py:\d+:main\] cmd = |values were not passed to `accelerate launch`"
        r"|Initializing (?:\d+ )?distributed tasks at|Started a local Ray instance"
    )
    SET_UP = (
        r"\* Running training \*|^wandb: Tracking run with|Num examples = [\d,]+ \| Num Epochs"
        r"|^usage: \S+ \[-h\]"
    )
    LOADING = (
        r"Loading (?:checkpoint shards|weights:)|Setting ds_accelerator to|^GPU available: "
        r"|loading (?:configuration|weights) file|Unsloth: Will patch"
        r"|^wandb: (?:Currently logged in|Syncing run)"
    )
    SETTING = "|".join(settings.PATTERNS)
    PID = r"\(pid: \d|Sending process \d|Killing subprocess \d|process \d+ spawned"
    TRACEBACK = r"Traceback \(most recent call last\)"
    CHAINED = "During handling of the above exception|direct cause of the following|^Original Tr"
    # An error that only carries those of other processes, which follow it.
    WRAPPER = (
        r"RayTaskError(?:\(\w+\))?: |failed to import on the worker|raised in its creation task"
        r"|Caught \w+ in (?:DataLoader worker|replica|pin memory)|\(\d+ sub-exceptions?\)"
    )
    # What comes before a traceback that Python prints, and then goes on.
    SURVIVED = (
        "Exception ignored|--- Logging error|Exception in thread|Error in atexit"
        "|Process ForkPoolWorker"
    )
    ADVISORY = (
        r"(?-i:Warning\b|WARNING|\bINFO\b|\bDEBUG\b|^\[?[WI]\d{3,4} )|\bretry(?:ing)?\b|^wandb:"
    )
    ERROR = r"(?-i:\w(?:Error|Exception)(?::|$))|\b(?:error|fatal|critical)[:\]]|command not found"
    VERDICT = r"^gpuready (?:watch|train): \[[a-z]+\.[a-z-]+\] "  # a code that we logged
    START = r"^gpuready (?:watch|train) on \S*:"  # our logs are appended to
    RESUME = r"^gpuready watch: to resume: "
    HOOK = r"^gpuready watch: running --on-exit"
    HOST = r"^ *host +: \S|:\d+:\d+ \[\d+\] (?:\S+ )?NCCL "


_MARKS = list(Mark)


@functools.cache
def _patterns() -> Patterns:
    return Patterns(mark.value for mark in _MARKS)


def marks_in(text: str) -> set[Mark]:
    return {_MARKS[number] for number in _patterns().found_in(text)}
