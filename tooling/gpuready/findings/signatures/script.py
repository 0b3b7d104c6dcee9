"""Errors in how a script was started or set up: its flags, its config, its files, its tracker."""

from __future__ import annotations

from gpuready.findings.signatures import readers
from gpuready.findings.signatures.signature import Signature

_TRACKERS = "wandb|swanlab|swankit|mlflow|comet_ml|neptune|clearml|aim|trackio"
_CORRECT = "correct the setting that the message names"
_ABSENT = r"^(?:\w+\.)*(?:FileNotFound|NotADirectory)Error\b|No such file or directory"
_ANY_ERROR = r"^[\w.]*(?:Error|Exception)\b"
_LAST = r"[^\n]*\z"  # ends a pattern for the frame that raised

SIGNATURES = (
    Signature(
        "config.unknown-key",
        "the program does not take an argument that it is given",
        ("error: unrecognized arguments",),
        "correct or remove the arguments that the message lists",
        role="fatal",
        read=readers.refused_flags,
    ),
    Signature(
        "config.unknown-key",
        "the config has a key that the program does not know",
        (
            r"Config(?:Key|Attribute)Error: |Could not override '|Extra inputs are not permitted",
            r"^Error: No such option|Could not consume arg|Unknown command line flag",
        ),
        "correct or remove the key that the message names",
    ),
    Signature(
        "config.bad-value",
        "the program refuses its command line",
        (
            r": error: (?:argument \S+: |the following arguments are required|ambiguous option)",
            r": error: one of the arguments|^Error: (?:Missing (?:option|argument)|Invalid value)",
            "The function received no value for the required argument",
        ),
        "correct the flag that the message names",
        role="fatal",
    ),
    Signature(
        "config.bad-value",
        "DeepSpeed's config is at odds with the trainer's settings",
        ("DeepSpeed config values that mismatch|Check batch related parameters",),
        'set the values that the message lists to "auto" in the DeepSpeed config',
    ),
    Signature(
        "config.syntax",
        "a config file is not valid YAML",
        (r"^(?:ruamel\.)?yaml\.\w+\.\w+Error",),
        "correct the line that the message names",
    ),
    Signature(
        "run.tracker",
        "the experiment tracker failed",
        (rf"^(?:{_TRACKERS})\.[\w.]*(?:Error|Exception)\b|api_key not configured",),
        'log in to the tracker on that machine, or set `report_to` to "none"',
        unless=("host.disk",),
        read=readers.tracker,
    ),
    Signature(
        "run.tracker",
        "the experiment tracker failed",
        (r"^[\w.]*Error\b",),
        'log in to the tracker on that machine, or set `report_to` to "none"',
        within=rf"-packages/(?:{_TRACKERS})/{_LAST}",
        broad=True,
        read=readers.tracker,
    ),
    Signature(
        "data.missing",
        "the dataset cannot be found",
        (_ABSENT,),
        "correct the data's path",
        within=r"/datasets/\w+\.py|/pandas/io/|/pyarrow/",
        broad=True,
        read=readers.missing_file,
    ),
    Signature(
        "run.file-missing",
        "a file that the run needs does not exist",
        (_ABSENT, r"can't open file '"),
        "correct the path that the message names",
        broad=True,
        read=readers.missing_file,
    ),
    Signature(
        "host.disk",
        "this user may not use a file or a folder",
        (r"^PermissionError|PermissionError at ",),
        "use a folder of your own, or change its permissions",
        broad=True,
        read=readers.unwritable,
    ),
    Signature(
        "config.bad-value",
        "the program refuses a setting",
        (
            r"^(?:omegaconf|hydra)\.errors\.|validation errors? for \w*(?:Config|Arg|Settings)",
            "MisconfigurationException|in your SLURM bash script",
        ),
        _CORRECT,
        broad=True,
    ),
    Signature(
        "config.bad-value",
        "the program refuses a setting",
        (r"^(?:Value|Assertion)Error\b",),
        _CORRECT,
        within=r"(?:/training_args\w*\.py|/hf_argparser\.py|/hparams/\w+\.py|/deepspeed/runtime/"
        rf"config\.py|/(?:trl|peft)/[\w/]*config\.py|/utils/quantization_config\.py"
        rf"|/(?:transformers|trl)/[\w/]*trainer\.py in (?:__init__|_validate_args)){_LAST}",
        broad=True,
    ),
    Signature(
        "data.bad-field",
        "datasets cannot make a table of the rows",
        (_ANY_ERROR, r"^pyarrow\.lib\."),
        "make every row hold the same fields, with the same types",
        within=rf"(?:/datasets/(?:packaged_modules/|table|arrow_writer)|pyarrow/){_LAST}",
        broad=True,
    ),
)
