"""Every finding code. `explain` and docs/codes.md are made from this table."""

from __future__ import annotations

from typing import NamedTuple


class Code(NamedTuple):
    meaning: str
    remedy: str


_BISECT = "Find the change to the engine or its compiler that brought it."

CODES = {
    "python.too-old": Code(
        "The target interpreter is older than Python 3.10.",
        "Run `setup` to make an environment, or name a newer interpreter with `--python`.",
    ),
    "python.not-found": Code(
        "The interpreter named does not run, or none with torch was found.",
        "Correct `--python` or `env.python`, or run `setup`.",
    ),
    "gpu.none": Code(
        "The machine has no NVIDIA GPU.",
        "Use a machine with one, or pass `--device cpu`.",
    ),
    "gpu.hidden": Code(
        "There are GPUs, but `CUDA_VISIBLE_DEVICES` selects none. It warns when a bad entry cuts"
        " the list short.",
        "Unset the variable, or list indices or UUIDs that exist.",
    ),
    "gpu.other-vendor": Code(
        "The accelerator is AMD's, Apple's or a Jetson. gpuready supports NVIDIA's desktop and"
        " data-centre GPUs on Linux, and CPUs.",
        "Use the vendor's own torch build; `--device cpu` still checks the recipe and the data.",
    ),
    "gpu.busy": Code(
        "Other processes hold the GPU. It warns from a quarter of the memory, and fails when under"
        " 1 GiB or 10% is free or the compute mode shuts the run out. In a log, memory ran out"
        " while others held at least a fifth of the card, and the request would fit without them.",
        "Stop those processes, or select another GPU with `CUDA_VISIBLE_DEVICES`.",
    ),
    "gpu.unhealthy": Code(
        "The driver asks for a reset, or the GPU has bad memory, has fallen off the bus, raises a"
        " hardware Xid error, is unlicensed or is in MIG mode with no instance. It warns when an"
        " idle GPU is slowed by heat or a power brake, and when only some GPUs are in MIG mode.",
        "Reboot. If that does not clear it, ask for another machine.",
    ),
    "gpu.slow": Code(
        "Under `gpu-check`, a GPU's matmuls or memory are far slower than a sound card's of that"
        " model, or than another such card's in the machine. It warns from 15% behind a sibling.",
        "Send the provider the output of `gpu-check --markdown`, and ask for another machine.",
    ),
    "gpu.throttled": Code(
        "The power limit is under 90% of the card's default, or heat or the power supply slows the"
        " GPU under load. It fails when the hardware keeps cutting the clock.",
        "Have the host restore the limit or repair the cooling, or ask for another machine.",
    ),
    "gpu.link": Code(
        "The GPU has four PCIe lanes or fewer, or its copies are slow or often sent again. It"
        " fails when a copy to the host or to another GPU arrives damaged, or not at all.",
        "Ask for another machine, unless you use one GPU and offload nothing.",
    ),
    "gpu.no-peer-access": Code(
        "The GPUs cannot reach each other's memory.",
        "Set `NCCL_P2P_DISABLE=1` and `NCCL_IB_DISABLE=1` for every rank.",
    ),
    "gpu.kernel-failed": Code(
        "A GPU kernel crashed, hung, failed an assertion or gave a wrong result.",
        "Run `gpu-check` to see which operations fail. Wrong numbers point to the hardware.",
    ),
    "driver.not-loaded": Code(
        "A GPU or NVIDIA's libraries are present, but no working driver is.",
        "Load the `nvidia` kernel module, or install the driver and reboot.",
    ),
    "driver.library-mismatch": Code(
        "The driver's libraries were upgraded under a running kernel module.",
        "Reboot the host.",
    ),
    "driver.container": Code(
        "The container was started without the GPU or its compute libraries, or has lost access.",
        "Create the container again with `--gpus all`.",
    ),
    "driver.fabric": Code(
        "CUDA error 802: an NVSwitch machine needs Fabric Manager, even for a job on one GPU.",
        "Start `nvidia-fabricmanager` on the host, at the driver's exact version.",
    ),
    "driver.compat": Code(
        "A forward-compatibility libcuda is in use on a GPU or driver that does not support it.",
        "Take the `compat` folder off the library path.",
    ),
    "driver.uvm": Code(
        "CUDA error 999 with a healthy driver: `nvidia_uvm` is missing, or broke during a suspend.",
        "Reload the `nvidia_uvm` module on the host, or reboot.",
    ),
    "driver.stub": Code(
        "The toolkit's link-time stub is loaded in place of the driver's libcuda.",
        "Take the `stubs` folder off the library path.",
    ),
    "driver.unresponsive": Code(
        "The driver hung, crashed or gave an unknown error when asked about its GPUs.",
        "Wait longer: `GPUREADY_DRIVER_TIMEOUT` sets the seconds (25, and 10 for each further"
        " GPU). Then look for Xid errors in `dmesg`, and reboot.",
    ),
    "torch.missing": Code("The target interpreter has no torch.", "Run `fix-torch` or `setup`."),
    "torch.cpu-build": Code(
        "There is an NVIDIA GPU, but this torch was built without CUDA.", "Run `fix-torch`."
    ),
    "torch.driver-too-old": Code(
        "torch was built for a newer major CUDA version than the driver runs. A newer minor"
        " version is no fault.",
        "Run `fix-torch`, or upgrade the host's driver.",
    ),
    "torch.arch": Code(
        "torch holds no code that this GPU can run, although `torch.cuda.is_available()` is true.",
        "Run `fix-torch`.",
    ),
    "torch.companion": Code(
        "torchvision, torchaudio, xformers or triton was built for another torch or CUDA.",
        "Run `fix-torch`, which replaces only that package.",
    ),
    "torch.damaged": Code(
        "Files or packages that torch needs are missing or cut short, or a repair was interrupted.",
        "Run `fix-torch`, which reinstalls only what is damaged.",
    ),
    "torch.mixed-cuda": Code(
        "An NVIDIA wheel for another CUDA version has overwritten or replaced torch's libraries.",
        "Run `fix-torch`. Uninstalling the stray wheel by hand deletes files that torch needs.",
    ),
    "torch.shadowed": Code(
        "`LD_LIBRARY_PATH` or `LD_PRELOAD` puts another copy of a library ahead of torch's own. It"
        " fails when symbols are missing, and warns when the copy may or may not clash.",
        "Take that folder off the path. Reinstalling torch changes nothing.",
    ),
    "torch.numpy": Code(
        "torch before 2.3 cannot use NumPy 2.", "Run `fix-torch`, which installs NumPy 1."
    ),
    "torch.nccl": Code(
        "The run uses several RTX 50 or RTX PRO cards with NCCL 2.26.2, from torch 2.7, which"
        " crashes on them with an illegal memory access.",
        "Run `fix-torch --torch '>=2.8'`.",
    ),
    "torch.bad-variable": Code(
        "torch refuses the value of an environment variable, such as `PYTORCH_CUDA_ALLOC_CONF`.",
        "Correct or unset it. Reinstalling torch changes nothing.",
    ),
    "stack.missing": Code(
        "The trainer, or a package that the run needs, is not installed.",
        "Run the command in the finding. `setup --python` adds only what is missing.",
    ),
    "stack.other-versions": Code(
        "A script or its requirements ask for other versions than it was rehearsed with.",
        "Use the rehearsed versions on the GPU machine, or install the others and check again.",
    ),
    "stack.incompatible": Code(
        "The packages are installed, but cannot work with this torch or with each other.",
        "Install the tested set with the command in the finding.",
    ),
    "stack.renamed-argument": Code(
        "The run passes an argument that the installed release of a library does not take.",
        "Use the argument's new name, or install the version that the script was written for.",
    ),
    "stack.bitsandbytes": Code(
        "bitsandbytes has no binary for this CUDA version or GPU, or its 4-bit layer fails.",
        "Install the tested version, and unset `BNB_CUDA_VERSION`.",
    ),
    "stack.no-compiler": Code(
        "Triton builds its launcher at run time, and there is no C compiler or no `Python.h`."
        " It fails with a torch that sends ordinary operations to Triton, as 2.13 and later do.",
        "Install gcc and Python's development headers, or set `TORCH_DISABLE_NATIVE_JIT=1`.",
    ),
    "host.disk": Code(
        "There is too little disk space for the model's download and every checkpoint that is kept,"
        " or the output folder cannot be written.",
        "Lower `save_total_limit`, free space, or move `HF_HOME` or `output_dir` to a larger disk.",
    ),
    "host.no-token": Code(
        "The run pushes to the Hugging Face Hub, and the machine has no token.",
        "Run `hf auth login` or set `HF_TOKEN`, with a token that can write.",
    ),
    "host.shm": Code(
        "`/dev/shm` is small. Data-loader workers and NCCL share memory through it.",
        "Start the container with `--shm-size=8g` or `--ipc=host`.",
    ),
    "host.system": Code(
        "gpuready's own trainer does not run on Windows.",
        "Judge the run with `--for-gpu`, and train on the GPU machine or in WSL.",
    ),
    "host.slow": Code(
        "The disk writes under 50 MB/s, or there are fewer than two cores for each GPU.",
        "Keep the model cache and the run on a local SSD, or ask for a larger machine.",
    ),
    "host.ram": Code(
        "The machine, or its container's limit, has too little memory to load the model.",
        "Use a larger machine or a smaller model.",
    ),
    "config.syntax": Code("The recipe is not valid YAML.", "Correct the line named."),
    "config.unknown-key": Code(
        "The config has a key that its trainer rejects or ignores.",
        "Correct its spelling or its section, or use its new name.",
    ),
    "config.not-training": Code(
        "The file is a script, or a config for inference, export or something else.",
        "Name the training config.",
    ),
    "config.duplicate-key": Code(
        "A key is set twice, and YAML would silently keep the last.", "Keep one of the two."
    ),
    "config.bad-value": Code(
        "A value is missing, of the wrong type, out of range or at odds with another.",
        "Use a value that the finding allows.",
    ),
    "config.unsupported-on-gpu": Code(
        "The run asks for bf16, flash attention or 4-bit weights, and the GPU is too old; or for"
        " fp16, which the model overflows.",
        "Use the precision or attention that the finding names, or a newer GPU.",
    ),
    "config.mixed-dtypes": Code(
        "Tensors of different precisions met, as when fp16 trains weights that are not float32.",
        "Use bf16 throughout, or cast the trainable weights to float32.",
    ),
    "config.no-gradients": Code(
        "No gradient reaches the weights that are to be trained.",
        "Adapt layers that the loss depends on.",
    ),
    "model.unavailable": Code(
        "The base model does not exist, is gated, cannot be reached or is quantized other than by"
        " bitsandbytes in 4 bits, or this torch may not load it.",
        "Name the original model, or accept its licence and run `hf auth login`.",
    ),
    "model.damaged": Code(
        "A file of the model is missing, unreadable, cut short or a Git LFS pointer, or the weights"
        " are not those that config.json describes.",
        "Download the model again.",
    ),
    "model.too-new": Code(
        "The installed transformers is older than the model.",
        "Upgrade transformers.",
    ),
    "model.context-exceeded": Code(
        "`model.max_seq_length` is longer than the model's context.", "Lower it."
    ),
    "model.unknown-target": Code(
        "A LoRA target matches no layer that LoRA can adapt. peft ignores it if another matches.",
        "Correct the name, or use `all-linear`.",
    ),
    "model.no-template": Code(
        "The tokenizer has no chat template, as is usual for a base model. Or TRL's"
        " `assistant_only_loss` needs `{% generation %}` marks that the template lacks.",
        "Use the model's instruct variant, or set `model.chat_template` to `chatml` or a Jinja"
        " file.",
    ),
    "model.vocab-mismatch": Code(
        "The tokenizer gives ids that the model's embedding has no rows for.",
        "Use the tokenizer that came with the weights.",
    ),
    "data.missing": Code(
        "A data file, dataset or split is absent or has no rows.",
        "Run `prepare`, or in another trainer's config correct the name.",
    ),
    "data.stale-cache": Code(
        "The trainer loads prepared rows from its cache, and the data has changed since. It fails"
        " when the cache is incomplete.",
        "Delete the folder that the finding names.",
    ),
    "data.stale": Code(
        "The sources, the settings or the prepared files have changed since `prepare` ran.",
        "Run `prepare`.",
    ),
    "data.syntax": Code("A line is not a JSON object in UTF-8.", "Correct the lines named."),
    "data.bad-field": Code(
        "A row has no `messages` or `text`, or a message has an unknown role or content that is"
        " not text. Or the row is a preference pair, is labelled as a bad answer, or needs media."
        " For another trainer, a row lacks the columns, fields or role tags that its config names.",
        "Correct the lines named, or convert the file with `prepare`.",
    ),
    "data.cannot-collate": Code(
        "Rows cannot be joined into a batch: they differ in length, or hold text.",
        "Use a collator that pads, and remove the columns that are not token ids.",
    ),
    "data.role-order": Code(
        "The turns are out of order, or the conversation does not end with the assistant.",
        "Correct the lines named.",
    ),
    "data.template-error": Code(
        "The chat template raises on a row, runs past its limits, or leaves out a message, a"
        " tool call or the last answer's reasoning.",
        "Correct the rows, or use a model or `model.chat_template` that supports them.",
    ),
    "data.reasoning-dropped": Code(
        "The chat template leaves out the reasoning of earlier turns, or the text beside a tool"
        " call, so that is not trained.",
        "To train it, add a row that ends with that turn.",
    ),
    "data.undefined-tool": Code(
        "Rows call tools and define none, so the model learns to call what it was not offered.",
        "Give those rows their `tools`.",
    ),
    "data.weight": Code(
        "A turn's `weight`, `loss` or `train` flag is a fraction, asks to train a turn that is no"
        " answer, or leaves its row with nothing to train.",
        "Flag only answers, each as 0 or 1.",
    ),
    "data.truncated": Code(
        "Rows are longer than `model.max_seq_length`. It fails when over 5% are cut. A row"
        " that loses its whole answer is left out of training. Another trainer cuts or drops rows"
        " by its own rule, and there it fails when over half are lost.",
        "Raise the length to the figure given, or shorten the rows.",
    ),
    "data.no-eos": Code(
        "Answers do not end in a token that stops generation, or that token's embedding was never"
        " trained and stays frozen, so the model never learns to stop.",
        "Use a chat template that ends each answer with the end-of-turn token, or set"
        " `model.eos_token`.",
    ),
    "data.double-bos": Code(
        "Rows start with the beginning-of-sequence token twice.",
        "Remove it from the text or from the template.",
    ),
    "data.special-token": Code(
        "A special token is typed into a message, where it acts as a control token.",
        "Remove it. The template adds those that are needed.",
    ),
    "data.duplicates": Code("Rows are repeated.", "`prepare` removes them."),
    "data.leakage": Code(
        "Eval rows are also in the training set, so the eval loss means nothing. It warns when"
        " only the prompt is shared.",
        "Let `prepare` make the split.",
    ),
    "corpus.below-threshold": Code(
        "The corpus has fewer examples than the recipe demands, or the guard disagrees with one.",
        "Add the examples that are short, or correct the ones named.",
    ),
    "safety.bypassed": Code(
        "The guard let through a probe that it must block, or could not be run.",
        "Fix the guard or the probes file.",
    ),
    "safety.over-blocking": Code(
        "The guard blocked a probe that it must allow, or no probe shows that it allows anything.",
        "Fix the guard, or add a probe that it must allow.",
    ),
    "run.out-of-memory": Code(
        "The run needs more GPU memory than is free. The preflight warns within 10% of the limit.",
        "Make the change that the finding names, or use a larger GPU.",
    ),
    "run.fragmented": Code(
        "GPU memory ran out, although torch holds unused memory that is at least as large as the"
        " request and 5% of the card.",
        "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
    ),
    "run.too-few-steps": Code(
        "The run would change no weight. It warns when the warm-up lasts as long as the run.",
        "Shorten the warm-up, or train for more steps.",
    ),
    "run.nothing-learnt": Code(
        "In the rehearsal, the weights that should train do not move, or the loss is zero.",
        "Check which tokens are trained, which layers are adapted, and the learning rate.",
    ),
    "run.deletes-files": Code(
        "The command would delete or move files that are there now. It only warns.",
        "Copy what you want to keep, or give the run another folder.",
    ),
    "run.bad-save": Code(
        "What the run saves does not load on the base model, lacks the trained weights, or prompts"
        " differently from training. It warns when the weights can still be merged from shards.",
        "Change the setting that the finding names.",
    ),
    "run.cannot-resume": Code(
        "The checkpoint that the run resumes from is missing, is torn or has no steps left. It"
        " warns when the checkpoint has no optimizer state, when the trainer ignores it, and when a"
        " pre-emption would lose the whole run or more than an hour.",
        "Resume from the whole checkpoint that the finding names, or use another output folder.",
    ),
    "run.starts-again": Code(
        "The output folder has checkpoints of an unfinished run, and this run writes over them.",
        "Use `train --resume`, or another output folder.",
    ),
    "run.diverged": Code(
        "The loss or the gradients became NaN or infinite.",
        "Lower the learning rate, and use bf16 or float32 rather than fp16.",
    ),
    "run.rehearsal-failed": Code(
        "The real libraries refused the model or the adapter, or the trainer failed on a small copy"
        " of the model, so it would on the real one.",
        "Correct the setting that the error names, or install the tested set of packages.",
    ),
    "run.nodes-differ": Code(
        "A node fails its own preflight, or differs from the others in packages, recipe or data."
        " It warns when only the driver or the GPU differs.",
        "Make the node that is named like the others.",
    ),
    "run.collective-failed": Code(
        "A node did not join in time, or an all-reduce failed or gave wrong sums.",
        "Start the same command on every node, and check the address, the port and the firewall.",
    ),
    "run.port-in-use": Code(
        "Another process holds the port on which the ranks meet.",
        "Stop the earlier run, or choose another `--master-port`.",
    ),
    "run.too-many-ranks": Code(
        "The run has more ranks than GPUs, or several of its ranks use the same GPU.",
        "Start one process for each visible GPU.",
    ),
    "run.interrupted": Code(
        "Preemption, a time limit, a signal or a closed terminal ended the run.",
        "Resume from the last checkpoint.",
    ),
    "run.over-budget": Code(
        "`--max-hours` or `--max-cost` ended the run before its last step.",
        "Resume from the last checkpoint, if the rest is worth its price.",
    ),
    "run.stalled": Code(
        "The run printed nothing and did no work for the time that `watch` allows.",
        "See where each rank waits with `py-spy dump`, and resume from the last checkpoint.",
    ),
    "run.unfinished": Code(
        "The log stops before the run's end, and names no error.",
        "If the run is over, diagnose its stderr, the scheduler's log and `dmesg` too.",
    ),
    "run.script-error": Code(
        "Your own code raised an exception, or called a library that refused the call.",
        "Correct the line that the finding names.",
    ),
    "run.file-missing": Code(
        "A file that the run opens does not exist.",
        "Correct the path, or copy the file to that machine.",
    ),
    "run.tracker": Code(
        "An experiment tracker, such as wandb, could not log in or reach its server.",
        "Log in on that machine, or turn the tracker off.",
    ),
    "run.unknown": Code(
        "The run failed, and no known cause fits.",
        "Start from the first error, which the finding shows.",
    ),
    "engine.crashed": Code(
        "The engine exited with an error, was killed or ran out of time.",
        "Follow its message. For a crash, build with `SANITIZE=address,undefined` and run again.",
    ),
    "engine.garbled": Code(
        "The engine's telemetry is cut off or unreadable, or lacks a figure that it must have.",
        "For a saved log, save all of stdout and stderr. Otherwise fix the engine or its parser.",
    ),
    "engine.wrong-logits": Code(
        "The logits are missing, not finite, or further from PyTorch's than the limits allow.",
        "Fix the format, kernels or path that the finding names.",
    ),
    "engine.lossy-quantization": Code(
        "The export's quantized file is over 0.1 nats (KL) from the unquantized model.",
        "Export again in a finer format. Small models lose the most to `q4_0`.",
    ),
    "engine.nondeterministic": Code(
        "Two runs with the same input and seed gave different tokens, logits or hit rates.",
        "Look for a race, a sum whose order depends on the threads, or an unseeded generator.",
    ),
    "engine.cache-changes-output": Code(
        "A smaller expert cache gave different tokens or logits.",
        "Look for a slot that is used before it is read, or overwritten while in use.",
    ),
    "engine.cache-ineffective": Code(
        "The expert cache does not hit more often as it grows.", _BISECT
    ),
    "engine.bad-profile": Code(
        "A phase is missing or negative, or the phases do not add up.",
        "Look for time that is charged twice or not at all.",
    ),
    "engine.too-slow": Code(
        "Even the fastest repeat decoded below the floor.",
        "`bench` shows where the time goes; `engine.thresholds.tiny_tok_s_floor` moves the floor.",
    ),
    "engine.disk-bound": Code(
        "The engine waited for the disk although every expert should have been in memory.", _BISECT
    ),
    "engine.slower": Code(
        "Run in turns with the baseline, this build took over 5% longer, beyond chance.",
        "Fix the change, or accept it with `--save-baseline`.",
    ),
    "engine.more-work": Code(
        "This build has more cache misses, bytes read or kernel launches than the baseline.",
        "Fix the change, or accept it with `--save-baseline`.",
    ),
    "engine.less-work": Code(
        "This build has fewer cache misses, bytes read or kernel launches than the baseline.",
        "If that was meant, keep it with `--save-baseline`.",
    ),
    "cuda.no-toolkit": Code(
        "No nvcc suits this driver and GPU, or the C++ compiler that it needs is missing.",
        "Run the command in the finding, or name an nvcc in `CUDACXX`.",
    ),
    "cuda.compile-failed": Code(
        "The CUDA back end does not compile or link.",
        "Fix the source, or use a C++ compiler that this nvcc accepts.",
    ),
    "cuda.no-gpu": Code(
        "`--require-gpu` was given, and the machine has no NVIDIA GPU.", "Use a machine with one."
    ),
    "cuda.init-failed": Code(
        "There is a GPU, but the engine could not use it.", "`preflight` finds the cause."
    ),
    "cuda.silent-fallback": Code(
        "Asked for the GPU, the engine ran on the CPU and reported success.", _BISECT
    ),
    "cuda.not-resident": Code(
        "Some dense tensors are not in device memory, or no kernel was launched.", _BISECT
    ),
    "cuda.wrong-kernel": Code(
        "An operation of the CUDA back end, run alone, differs from its definition.",
        "Fix the kernel that the finding names. If only the real GPU fails, try another one.",
    ),
    "cuda.disagrees": Code(
        "The CUDA and CPU back ends give different logits or top tokens for the same input.",
        "If the CPU regression passes, the fault is in the CUDA back end or the GPU.",
    ),
    "hardware.failed": Code(
        "In `nox -s hardware`, one of gpuready's own commands crashed or gave a wrong result.",
        "Report it, with the JSON record.",
    ),
    "hardware.mispredicted": Code(
        "In `nox -s hardware`, a run's memory or time was not as the preflight predicted. It fails"
        " when tensors took over 10% more.",
        "Report it, with the JSON record.",
    ),
}

_PREFLIGHT_FAMILIES = (
    "python", "gpu", "driver", "torch", "stack", "host", "config", "model", "data", "corpus",
    "safety", "run",
)  # fmt: skip


def is_misspelt(code: str) -> bool:
    """A user's own checks have codes of their own, in families of their own."""
    family, dot, _ = code.partition(".")
    return code not in CODES and (not dot or family in _PREFLIGHT_FAMILIES)
