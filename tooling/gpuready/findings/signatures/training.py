"""Errors that come of the model, the data or the run's settings."""

from __future__ import annotations

from gpuready.findings.signatures.signature import NO_CUDA, UNKNOWN, Signature

_DOWNLOAD_AGAIN = "download the file again; for a checkpoint, resume from the one before it"
_RESIZE = (
    "call `model.resize_token_embeddings(len(tokenizer))` after adding tokens, or use the model's"
    " own tokenizer"
)
_BAD_JSON = "JSONDecodeError|UnicodeDecodeError"
_FIND_ROWS = "`gpuready preflight` names the lines; correct them"
_COLLATE = (
    "use a collator that pads the labels too, such as DataCollatorForSeq2Seq, and remove the"
    " columns that are not token ids"
)

SIGNATURES = (
    Signature(
        "config.bad-value",
        "the evaluation does not report the metric that chooses the best model",
        ("which is not found in the evaluation metrics",),
        "set metric_for_best_model to one of the available metrics that the message lists",
    ),
    Signature(
        "host.no-token",
        "the Hub wants a token that can write",
        (
            "LocalTokenNotFoundError|Token is required|have the rights to create a",
            r"(?:Unauthorized|Forbidden)'? for url:? \S*/api/repos/create",
        ),
        "run `hf auth login` or set HF_TOKEN, with a token that can write",
    ),
    Signature(
        "model.unavailable",
        "the model is gated, and this token has no access to it",
        (
            "GatedRepoError|access (?:a )?gated repo|is a gated (?:repo|model)",
            "is restricted. You must|not in the authorized list",
        ),
        "accept the model's licence on its Hub page, and run `hf auth login` or set HF_TOKEN",
    ),
    Signature(
        "data.missing",
        "the data set cannot be found, or has no rows",
        (
            r"DatasetNotFoundError|DataFilesNotFoundError|EmptyDatasetError|is a gated dataset",
            r"FileNotFoundError: (?:Unable to find '|Couldn't find (?:a dataset|any data))",
            r"No such file or directory: '\S*\.(?:jsonl|parquet|csv)'|Undefined dataset",
            r"Cannot find valid samples|Cannot open \S*dataset_info|corresponds to no data",
            r"but got num_samples=0|Repository Not Found for url: \S*/datasets/",
        ),
        "correct the data's path or name, and see that no filter drops every row",
    ),
    Signature(
        "model.unavailable",
        "there is no such model, or this token may not see it",
        (
            "is not a local folder (?:and|or)|RepositoryNotFoundError|RevisionNotFoundError",
            "Repo id must (?:be in the form|use alphanumeric)|Incorrect path_or_model_id",
            r"Invalid (?:user token|credentials in Authorization)",
            r"(?:Unauthorized|Forbidden)'? for url:? \S*huggingface",
        ),
        "correct {base_model}; for a private model, run `hf auth login` or set HF_TOKEN",
    ),
    Signature(
        "model.unavailable",
        "the Hub cannot be reached",
        (
            r"couldn't connect to '\S*(?:hugging|hf)|LocalEntryNotFoundError|OfflineModeIsEnabled",
            r"(?:Requests|Error|Gateway|Unavailable|out)'? for url:? \S*(?:huggingface|hf)\.co",
            "CAS service error",
            r"ConnectionPool\(host='[\w.-]*(?:huggingface|hf)\.co",
        ),
        "check the network and HF_HUB_OFFLINE, or download the model first with `hf download`",
    ),
    Signature(
        "model.damaged",
        "a weights file is cut short, corrupt or a Git LFS pointer",
        (
            "Error while deserializing|MetadataIncompleteBuffer|HeaderToo(?:Large|Small)",
            "InvalidHeaderDeserialization|file not fully covered|PytorchStreamReader failed",
            "invalid load key|pickle data was truncated|unexpected EOF, expected",
            "Unable to load weights from pytorch|without having git-lfs|Consistency check failed",
        ),
        _DOWNLOAD_AGAIN,
    ),
    Signature(
        "model.damaged",
        "a file of the model is missing or unreadable",
        (
            "does not appear to have (?:a file|files) named|Error no file named",
            r"No such file or directory: .\S*(?:-of-\d+\.(?:safetensors|bin)|trainer_state\.json)",
            r"config\.json' is not a valid JSON|ParseFromArray|could not parse ModelProto",
        ),
        _DOWNLOAD_AGAIN,
        unless=("model.unavailable", "host.disk"),
    ),
    Signature(
        "model.damaged",
        "a file of the model is cut short or corrupt",
        (
            f"{_BAD_JSON}|EOF while parsing|EOFError: Ran out of input|expected value at line 1",
            "BadZipFile",
        ),
        _DOWNLOAD_AGAIN,
        within=r"transformers/(?:tokenization_|configuration_|modeling_utils|utils/hub)\w*\.py"
        r"|torch/serialization\.py|in load_from_json",
    ),
    Signature(
        "model.vocab-mismatch",
        "a token id is beyond the model's embedding",
        ("index out of range in self",),
        _RESIZE,
        within="in embedding|modules/sparse.py",
    ),
    Signature(
        "model.vocab-mismatch",
        "a label is beyond the model's outputs",
        (r"IndexError: Target \d+ is out of bounds",),
        _RESIZE,
    ),
    Signature(
        "model.vocab-mismatch",
        "the weights were saved with a vocabulary of another size",
        (r"size mismatch for \S*(?:embed_tokens|lm_head|wte)",),
        "resize the model's embedding to the saved tokenizer before loading them",
    ),
    Signature(
        "model.no-template",
        "the tokenizer has no chat template",
        (
            "chat_template is not set|does not have a chat template|has no chat template",
            "chat_template choice is tokenizer_default but",
        ),
        "use the model's instruct variant, or give the tokenizer a chat template",
    ),
    Signature(
        "model.unknown-target",
        "a LoRA target matches no layer that LoRA can adapt",
        (
            r"not found in the base model|is not supported. Currently, only",
            r"No modules were targeted",
            r"Please specify `target_modules`|Error: Target module ",
        ),
        "name only linear or embedding layers of this model in {lora_targets}, or use all-linear",
    ),
    Signature(
        "run.rehearsal-failed",
        "adapters on experts cannot have dropout",
        ("ParamWrapper does not work with lora_dropout",),
        "adapters on experts cannot have dropout: set {lora_dropout} to 0, or name only the"
        " attention layers in {lora_targets}",
    ),
    Signature(
        "run.rehearsal-failed",
        "the model needs code of its own, which is not trusted",
        ("contains custom code|(?:argument|option) `trust_remote_code=True`",),
        "read the model's own code, and then set {trust_remote_code} to true",
    ),
    Signature(
        "config.no-gradients",
        "nothing in the loss needs a gradient",
        (
            "does not require grad and does not have|optimizer got an empty parameter list",
            "fine-tuning on purely quantized|doesn't have any parameter that requires a gradient",
            "None of the inputs have requires_grad|No inf checks were recorded",
        ),
        "see that the adapter is trainable; with gradient checkpointing, set `use_reentrant: false`"
        " or call `model.enable_input_require_grads()`",
    ),
    Signature(
        "config.mixed-dtypes",
        "fp16 loss scaling met trainable weights that are not float32",
        (
            "Attempting to unscale FP16 gradients",
            r"non_finite_check_and_unscale\S* not implemented for 'BFloat16'",
        ),
        "use bf16 instead of fp16, or cast the trainable weights to float32",
    ),
    Signature(
        "config.mixed-dtypes",
        "an operation met tensors of different precisions",
        (
            r"expected scalar type (?:Half|B?Float\d*) but found (?:Half|B?Float)",
            "mat1 and mat2 (?:must|to) have the same dtype",
            "FlashAttention only supports? fp16 and bf16",
            r"Input type \(\S+\) and (?:weight|bias) type \([\w:]+\) should be the same",
        ),
        "load the model in the precision that the run trains in, and turn on bf16 or fp16 to match",
    ),
    Signature(
        "config.bad-value",
        "a model that `device_map` has placed cannot be trained by several ranks",
        (
            "can't train a model that has been loaded (?:with|in)",
            "DeepSpeed Zero-3 is not compatible with",
        ),
        'remove `device_map`, or for a quantized model set it to `{"":'
        ' int(os.environ["LOCAL_RANK"])}`',
    ),
    Signature(
        "config.bad-value",
        "the output folder is not empty, and the script will not write over it",
        (r"Output directory (?:\S+ )?already exists and is not empty",),
        "use another folder as {output_dir}, or resume from its checkpoint",
    ),
    Signature(
        "config.bad-value",
        "the model has no such attention implementation",
        ("does not support (?:Flash Attention|an attention implementation)",),
        "set {attention} to one that the model has, such as eager",
    ),
    Signature(
        UNKNOWN,
        "DistributedDataParallel met a parameter that was unused, or used twice",
        ("Expected to mark a variable ready only once|Expected to have finished reduction",),
        "with gradient checkpointing, set `use_reentrant: false`; set"
        " `ddp_find_unused_parameters` to true only if some parameters get no gradient",
    ),
    Signature(
        "run.cannot-resume",
        "there is no checkpoint to resume from",
        ("No valid checkpoint found in output|Can't find a valid checkpoint at",),
        "name a whole checkpoint in `resume_from_checkpoint`, or remove that to start anew",
    ),
    Signature(
        "run.cannot-resume",
        "the checkpoint's optimizer state is of other parameters than this run's",
        ("loaded state dict (?:contains a parameter group|has a different number of parameter)",),
        "resume with the model and adapter settings that saved it",
    ),
    Signature(
        "data.missing",
        "the dataset has no such split or configuration",
        (r"Unknown split .\w|BuilderConfig \S+ not found|Config name is missing",),
        "name one of those that the message lists",
    ),
    Signature(
        "data.bad-field",
        "the rows lack a column that the run reads",
        (
            r"Column (?:name |to remove )?\S+ (?:doesn't exist|not in the dataset)",
            "No columns in the dataset match the model|The model did not return a loss",
            "You (?:have to|must) specify (?:either|exactly one of) (?:decoder_)?input_ids",
        ),
        "give the rows the columns that the message asks for; the Trainer needs `input_ids` and"
        " `labels`",
    ),
    Signature(
        "data.bad-field",
        "a field's type changes from row to row",
        (r"changed from \w+ to \w+ in row",),
        "give that field one type in every row",
    ),
    Signature(
        "model.unavailable",
        "the model's folder lacks a file, or the name is no model",
        (
            r"Can't load (?:tokenizer|the configuration|the model|\w+ \w+) (?:for|of) '",
            "Can't find 'adapter_config.json'|Unrecognized model in ",
        ),
        "see that {base_model} is a model on the Hub, or a folder with its config and tokenizer",
        broad=True,
    ),
    Signature(
        "data.role-order",
        "the chat template refuses the order of a row's turns",
        ("roles must alternate|conversation must start with",),
        _FIND_ROWS,
    ),
    Signature(
        "data.template-error",
        "the chat template raises on a row",
        (
            r"jinja2\.exceptions\.|^(?:Template|Undefined)Error: |System role not supported",
            "at least one example has no assistant tokens",
        ),
        "change the rows to what the template allows, or use another template",
    ),
    Signature(
        "data.syntax",
        "a data file cannot be parsed",
        (
            "JSON parse error|Error tokenizing data|CSV parse error|Parquet magic bytes not found",
            "InvalidLineError",
        ),
        _FIND_ROWS,
    ),
    Signature(
        "data.syntax",
        "a data file cannot be parsed",
        (f"{_BAD_JSON}|ValueError: (?:Trailing data|Expected object or value)",),
        _FIND_ROWS,
        broad=True,
        within=r"datasets/packaged_modules/|in \w*(?:data|jsonl)\w*$|data\w*\.py",
    ),
    Signature(
        "data.bad-field",
        "the rows do not all have the same fields and types",
        ("DatasetGenerationCastError|because column names don't match|cannot mix \\w+ and non-",),
        _FIND_ROWS,
    ),
    Signature(
        "data.cannot-collate",
        "the rows cannot be joined into a batch",
        (
            "Unable to create tensor, you should|each element in list of batch should be of equal",
            "default_collate: batch must contain|Trying to resize storage that is not resizable",
            "You should supply an encoding or a list of encodings",
        ),
        _COLLATE,
    ),
    Signature(
        "data.cannot-collate",
        "the rows cannot be joined into a batch",
        (
            "expected sequence of length|stack expects each tensor to be equal size",
            "too many dimensions 'str'|invalid data type 'str'|Could not infer dtype of",
        ),
        _COLLATE,
        within="collat",
    ),
    Signature(
        "data.cannot-collate",
        "the tokenizer has no padding token, so rows cannot be joined into a batch",
        ("tokenizer does not have a padding token|if no padding token is defined",),
        "set `tokenizer.pad_token`, and the model's `config.pad_token_id`, to a token that the"
        " rows do not use",
    ),
    Signature(
        "data.truncated",
        "rows have no token left to train on, as when their answers are cut off",
        (
            "Could not find (?:response|instruction) key|ignored in loss calculation",
            r"all (?:the )?labels (?:in your dataset )?are -100|no (?:trainable|supervised) tokens",
        ),
        "raise {max_seq_length}, and see that the marker of an answer matches the chat template",
    ),
    Signature(
        "run.diverged",
        "the loss or the gradients became NaN or infinite",
        (
            "loss scale already at minimum|Minimum loss scale reached|returned nan values in its",
            r"loss (?:is|became|was) (?:nan|inf\b|not finite|non-finite)|(?:nan|non-finite) loss",
            "for gradients from `parameters` is non-finite|found NaN in local|nan detected in",
        ),
        unless=NO_CUDA,
    ),
)
