"""Every finding code. `explain` and docs/codes.md are made from this table."""

from __future__ import annotations

from typing import NamedTuple


class Code(NamedTuple):
    meaning: str  # docs/codes.md has only its first sentence
    remedy: str


_BISECT = "Find the change to the engine or its compiler that brought it."

CODES = {
    "python.too-old": Code(
        "The Python is older than 3.10.",
        "Run `setup` to make an environment, or name a newer interpreter with `--python`.",
    ),
    "python.not-found": Code(
        "No working Python with torch was found. Either the one that you named does not run, or"
        " none of the usual ones has torch.",
        "Correct `--python` or `env.python`, or run `setup`.",
    ),
    "gpu.none": Code(
        "The machine has no NVIDIA GPU.",
        "Use a machine with one, or pass `--device cpu`.",
    ),
    "gpu.hidden": Code(
        "`CUDA_VISIBLE_DEVICES` hides every GPU. It warns when a bad entry only cuts the list"
        " short.",
        "Unset the variable, or list indices or UUIDs that exist.",
    ),
    "gpu.other-vendor": Code(
        "The accelerator is AMD's, Apple's or a Jetson. gpuready supports only NVIDIA's desktop"
        " and data-centre GPUs on Linux, and CPUs.",
        "Use the vendor's own torch build; `--device cpu` still checks the recipe and the data.",
    ),
    "gpu.busy": Code(
        "Other processes hold the GPU. It warns from a quarter of the memory, and fails when under"
        " 1 GiB or 10% is free or the compute mode shuts the run out. In a log, memory ran out"
        " while others held at least a fifth of the card, and the request would fit without them.",
        "Stop those processes, or select another GPU with `CUDA_VISIBLE_DEVICES`.",
    ),
    "gpu.unhealthy": Code(
        "The GPU has a hardware fault, or is not usable as it is set up. The driver asks for a"
        " reset, or the GPU has bad memory, has fallen off the bus, raises a hardware Xid error,"
        " is unlicensed or is in MIG mode with no instance. It warns when an idle GPU is slowed by"
        " heat or a power brake, and when only some GPUs are in MIG mode.",
        "Reboot. If that does not clear it, ask for another machine.",
    ),
    "gpu.slow": Code(
        "The GPU is slower than its model should be. `gpu-check` compares its matmuls and memory"
        " with a sound card's, and with other such cards in the machine. It warns from 15% behind"
        " one of those.",
        "Send the provider the output of `gpu-check --markdown`, and ask for another machine.",
    ),
    "gpu.throttled": Code(
        "Heat or a lack of power slows the GPU. It warns when the power limit is under 90% of the"
        " card's default, or the GPU slows under load. It fails when the hardware keeps cutting"
        " the clock.",
        "Have the host restore the limit or repair the cooling, or ask for another machine.",
    ),
    "gpu.link": Code(
        "The GPU's link is slow or faulty. It warns of four PCIe lanes or fewer, and of copies"
        " that are slow or often sent again. It fails when a copy to the host or to another GPU"
        " arrives damaged, or not at all.",
        "Ask for another machine, unless you use one GPU and offload nothing.",
    ),
    "gpu.no-peer-access": Code(
        "The GPUs cannot reach each other's memory.",
        "Set `NCCL_P2P_DISABLE=1` and `NCCL_IB_DISABLE=1` for every rank.",
    ),
    "gpu.kernel-failed": Code(
        "A GPU kernel crashed, hung or gave a wrong result. A failed assertion in a kernel counts"
        " too.",
        "Run `gpu-check` to see which operations fail. Wrong numbers point to the hardware.",
    ),
    "driver.not-loaded": Code(
        "No working NVIDIA driver is loaded. A GPU or NVIDIA's libraries are present.",
        "Load the `nvidia` kernel module, or install the driver and reboot.",
    ),
    "driver.library-mismatch": Code(
        "The driver's libraries do not match its kernel module. They were upgraded while it was"
        " running.",
        "Reboot the host.",
    ),
    "driver.container": Code(
        "The container cannot reach the GPU. It was started without the GPU or its compute"
        " libraries, or it has lost access.",
        "Create the container again with `--gpus all`.",
    ),
    "driver.fabric": Code(
        "Fabric Manager is not running (CUDA error 802). An NVSwitch machine needs it, even for a"
        " job on one GPU.",
        "Start `nvidia-fabricmanager` on the host, at the driver's exact version.",
    ),
    "driver.compat": Code(
        "An unsupported forward-compatibility libcuda is in use. This GPU or driver cannot run it.",
        "Take the `compat` folder off the library path.",
    ),
    "driver.uvm": Code(
        "`nvidia_uvm` is missing or broken (CUDA error 999). The driver is otherwise healthy. A"
        " suspend can cause this.",
        "Reload the `nvidia_uvm` module on the host, or reboot.",
    ),
    "driver.stub": Code(
        "The toolkit's stub is loaded in place of libcuda. The stub is only for linking, and the"
        " real library comes with the driver.",
        "Take the `stubs` folder off the library path.",
    ),
    "driver.unresponsive": Code(
        "The driver does not answer. It hung, crashed or gave an unknown error when asked about"
        " its GPUs.",
        "Wait longer: `GPUREADY_DRIVER_TIMEOUT` sets the seconds (25, and 10 for each further"
        " GPU). Then look for Xid errors in `dmesg`, and reboot.",
    ),
    "torch.missing": Code("torch is not installed.", "Run `fix-torch` or `setup`."),
    "torch.cpu-build": Code(
        "This torch was built without CUDA. The machine has an NVIDIA GPU.", "Run `fix-torch`."
    ),
    "torch.driver-too-old": Code(
        "The driver is too old for this torch. torch was built for a newer major CUDA version"
        " than the driver runs. A newer minor version is no fault.",
        "Run `fix-torch`, or upgrade the host's driver.",
    ),
    "torch.arch": Code(
        "torch has no code for this GPU. `torch.cuda.is_available()` is true all the same.",
        "Run `fix-torch`.",
    ),
    "torch.companion": Code(
        "torchvision, torchaudio, xformers or triton does not match torch. It was built for"
        " another torch or CUDA.",
        "Run `fix-torch`, which replaces only that package.",
    ),
    "torch.damaged": Code(
        "torch's installation is incomplete. Files or packages that it needs are missing or cut"
        " short, or a repair was interrupted.",
        "Run `fix-torch`, which reinstalls only what is damaged.",
    ),
    "torch.mixed-cuda": Code(
        "torch has libraries from another CUDA version. A stray NVIDIA wheel has overwritten or"
        " replaced its own.",
        "Run `fix-torch`. Uninstalling the stray wheel by hand deletes files that torch needs.",
    ),
    "torch.shadowed": Code(
        "`LD_LIBRARY_PATH` or `LD_PRELOAD` hides a library of torch's. Another copy is loaded"
        " first. It fails when symbols are missing, and warns when the copy may or may not clash.",
        "Take that folder off the path. Reinstalling torch changes nothing.",
    ),
    "torch.numpy": Code(
        "torch before 2.3 cannot use NumPy 2.", "Run `fix-torch`, which installs NumPy 1."
    ),
    "torch.nccl": Code(
        "torch's NCCL crashes on these GPUs. NCCL 2.26.2, from torch 2.7, makes an illegal memory"
        " access on several RTX 50 or RTX PRO cards.",
        "Run `fix-torch --torch '>=2.8'`.",
    ),
    "torch.bad-variable": Code(
        "torch refuses the value of an environment variable. `PYTORCH_CUDA_ALLOC_CONF` is the"
        " usual one.",
        "Correct or unset it. Reinstalling torch changes nothing.",
    ),
    "stack.missing": Code(
        "A package that the run needs is not installed. It may be the trainer itself.",
        "Run the command in the finding. `setup --python` adds only what is missing.",
    ),
    "stack.other-versions": Code(
        "A script asks for other versions than were rehearsed. They are in its own `pip install`,"
        " or in its requirements.",
        "Use the rehearsed versions on the GPU machine, or install the others and check again.",
    ),
    "stack.incompatible": Code(
        "The installed packages do not work together. They clash with this torch or with each"
        " other.",
        "Install the tested set with the command in the finding.",
    ),
    "stack.renamed-argument": Code(
        "The installed release of a library refuses an argument.",
        "Use the argument's new name, or install the version that the script was written for.",
    ),
    "stack.bitsandbytes": Code(
        "bitsandbytes does not work here. It has no binary for this CUDA version or GPU, or its"
        " 4-bit layer fails.",
        "Install the tested version, and unset `BNB_CUDA_VERSION`.",
    ),
    "stack.no-compiler": Code(
        "Triton has no C compiler or no `Python.h`. It needs both to build its launcher at run"
        " time. It fails with a torch that sends ordinary operations to Triton, as 2.13 and later"
        " do.",
        "Install gcc and Python's development headers, or set `TORCH_DISABLE_NATIVE_JIT=1`.",
    ),
    "host.disk": Code(
        "The disk is too small, or cannot be written. It must hold the model's download and every"
        " checkpoint that is kept.",
        "Lower `save_total_limit`, free space, or move `HF_HOME` or `output_dir` to a larger disk.",
    ),
    "host.no-token": Code(
        "The run pushes to the Hub, and has no token. The preflight does not ask the Hub whether"
        " a token can write.",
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
        "The disk is slow, or there are too few cores. The limits are 50 MB/s of writes, and two"
        " cores for each GPU.",
        "Keep the model cache and the run on a local SSD, or ask for a larger machine.",
    ),
    "host.ram": Code(
        "There is too little RAM to load the model. A container's or Slurm's limit counts.",
        "Use a larger machine or a smaller model.",
    ),
    "config.syntax": Code(
        "A config, script or notebook cannot be parsed.", "Correct the line named."
    ),
    "config.unknown-key": Code(
        "The trainer rejects or ignores a key.",
        "Correct its spelling or its section, or use its new name.",
    ),
    "config.not-training": Code(
        "The file is not a training config. It is a script, or a config for inference, export or"
        " something else.",
        "Name the training config. A script goes after `--`, as in `preflight -- python train.py`.",
    ),
    "config.duplicate-key": Code(
        "A key is set twice. YAML would silently keep the last value.", "Keep one of the two."
    ),
    "config.bad-value": Code(
        "A value is missing or not allowed. It may be of the wrong type, out of range or at odds"
        " with another.",
        "Use a value that the finding allows.",
    ),
    "config.unsupported-on-gpu": Code(
        "A setting cannot work on this GPU. The GPU is too old for bf16, flash attention or 4-bit"
        " weights, or the model overflows in fp16.",
        "Use the precision or attention that the finding names, or a newer GPU.",
    ),
    "config.needs-gpu": Code(
        "A run on the CPU asks for a GPU. A line names `cuda`, or a setting uses GPU kernels.",
        "Change that line or setting. If the run is meant for a GPU, check it with `--for-gpu`.",
    ),
    "config.mixed-dtypes": Code(
        "Tensors of different precisions met. This happens when fp16 trains weights that are not"
        " float32.",
        "Use bf16 throughout, or cast the trainable weights to float32.",
    ),
    "config.no-gradients": Code(
        "No gradient reaches the trainable weights.", "Adapt layers that the loss depends on."
    ),
    "model.unavailable": Code(
        "The base model cannot be fetched or used. It does not exist, is gated or cannot be"
        " reached, or this torch may not load it. gpuready's own trainer also refuses a quantized"
        " model, unless bitsandbytes saved it in 4 bits.",
        "Name the original model, or accept its licence and run `hf auth login`.",
    ),
    "model.damaged": Code(
        "A file of the model is missing or damaged. It may be unreadable, cut short or a Git LFS"
        " pointer, or the weights are not those that config.json describes.",
        "Download the model again.",
    ),
    "model.too-new": Code(
        "The installed transformers is older than the model.",
        "Upgrade transformers.",
    ),
    "model.context-exceeded": Code(
        "The sequence length exceeds the model's context. It only warns if the model has rotary"
        " positions, which go on past it.",
        "Lower it.",
    ),
    "model.unknown-target": Code(
        "A LoRA target matches no layer. Only layers that LoRA can adapt count. peft ignores such"
        " a target if another one matches.",
        "Correct the name, or use `all-linear`.",
    ),
    "model.no-template": Code(
        "The tokenizer has no usable chat template. That is usual for a base model. TRL's"
        " `assistant_only_loss` also needs `{% generation %}` marks in the template.",
        "Use the model's instruct variant, or set `model.chat_template` to `chatml` or a Jinja"
        " file.",
    ),
    "model.vocab-mismatch": Code(
        "The tokenizer gives ids that the embedding lacks.",
        "Use the tokenizer that came with the weights.",
    ),
    "data.missing": Code(
        "A dataset is absent or has no rows. This covers files and splits too.",
        "Run `prepare`, or in another trainer's config correct the name.",
    ),
    "data.stale-cache": Code(
        "The trainer's cache of prepared rows is out of date. The trainer would load it in place"
        " of the data. It fails when the cache is incomplete.",
        "Delete the folder that the finding names.",
    ),
    "data.stale": Code(
        "The data has changed since `prepare` ran. This covers the sources, the settings and the"
        " prepared files.",
        "Run `prepare`.",
    ),
    "data.syntax": Code("A data file cannot be decoded or parsed.", "Correct the lines named."),
    "data.bad-field": Code(
        "A row lacks the fields that the trainer reads. For a recipe, it has no `messages` or"
        " `text`, has an unknown role or content that is not text, is a preference pair, is"
        " labelled as a bad answer, or needs media. For another trainer, it lacks the columns,"
        " fields or role tags that the config names.",
        "Correct the lines named, or convert the file with `prepare`.",
    ),
    "data.cannot-collate": Code(
        "Rows cannot be joined into a batch. They differ in length, or hold text.",
        "Use a collator that pads, and remove the columns that are not token ids.",
    ),
    "data.role-order": Code(
        "A conversation's turns are out of order. It must also end with the assistant.",
        "Correct the lines named.",
    ),
    "data.template-error": Code(
        "The chat template fails on a row. It raises, runs past its limits, or leaves out a"
        " message, a tool call or the last answer's reasoning.",
        "Correct the rows, or use a model or `model.chat_template` that supports them.",
    ),
    "data.reasoning-dropped": Code(
        "The chat template drops earlier turns' reasoning. It may also drop the text beside a"
        " tool call. What it drops is not trained.",
        "To train it, add a row that ends with that turn.",
    ),
    "data.undefined-tool": Code(
        "Rows call tools and define none. The model would learn to call what it was not offered.",
        "Give those rows their `tools`.",
    ),
    "data.weight": Code(
        "A turn's `weight`, `loss` or `train` flag is unusable. It is a fraction, asks to train a"
        " turn that is no answer, or leaves its row with nothing to train.",
        "Flag only answers, each as 0 or 1.",
    ),
    "data.truncated": Code(
        "Rows are longer than the sequence length. Each trainer cuts or drops them by its own"
        " rule. It fails when the trainer would stop, when over half the rows are dropped or lose"
        " their whole answer, or when no answer keeps its end token.",
        "Raise the length to the figure given, or shorten the rows.",
    ),
    "data.no-eos": Code(
        "The model would never learn to stop. Answers do not end in a token that stops"
        " generation, or that token's embedding was never trained and stays frozen.",
        "Use a chat template that ends each answer with the end-of-turn token, or set"
        " `model.eos_token`.",
    ),
    "data.double-bos": Code(
        "Rows start with the beginning-of-sequence token twice.",
        "Remove it from the text or from the template.",
    ),
    "data.special-token": Code(
        "A special token is typed into a message. It acts there as a control token.",
        "Remove it. The template adds those that are needed.",
    ),
    "data.duplicates": Code("Rows are repeated.", "`prepare` removes them."),
    "data.leakage": Code(
        "Eval rows are also in the training set. It fails when over half of them are, because the"
        " eval loss then means nothing. It warns of fewer, and when only the prompt is shared.",
        "Let `prepare` make the split.",
    ),
    "data.unseeded-split": Code(
        "Other eval rows are held out at each start. `evaluate` then cannot find them, and a"
        " resumed run may train on them.",
        "Give the split a seed, or keep the eval rows in a file of their own.",
    ),
    "corpus.below-threshold": Code(
        "The corpus falls short of the recipe's demands. It has too few examples, or the guard"
        " disagrees with one.",
        "Add the examples that are short, or correct the ones named.",
    ),
    "safety.bypassed": Code(
        "The guard let through a probe that it must block. A guard that cannot be run counts too.",
        "Fix the guard or the probes file.",
    ),
    "safety.over-blocking": Code(
        "The guard blocked a probe that it must allow. It also fails when no probe shows that the"
        " guard allows anything.",
        "Fix the guard, or add a probe that it must allow.",
    ),
    "run.out-of-memory": Code(
        "The run needs more GPU memory than is free. The preflight warns within 10% of the limit.",
        "Make the change that the finding names, or use a larger GPU.",
    ),
    "run.fragmented": Code(
        "GPU memory ran out because it was fragmented. torch held unused memory that was at least"
        " as large as the request, and as 5% of the card.",
        "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
    ),
    "run.too-few-steps": Code(
        "The run would change no weight. It warns when the warm-up lasts as long as the run.",
        "Shorten the warm-up, or train for more steps.",
    ),
    "run.nothing-learnt": Code(
        "The weights do not move, or the loss is zero. The rehearsal looks at the weights that"
        " should train.",
        "Check which tokens are trained, which layers are adapted, and the learning rate.",
    ),
    "run.deletes-files": Code(
        "The command would delete or move existing files. It only warns.",
        "Copy what you want to keep, or give the run another folder.",
    ),
    "run.bad-save": Code(
        "The run would save no usable model. What it saves does not load on the base model, lacks"
        " the trained weights, or prompts differently from training. It warns when the weights can"
        " still be merged from shards.",
        "Change the setting that the finding names.",
    ),
    "run.cannot-resume": Code(
        "The run cannot be resumed. Its checkpoint is missing, is torn or has no steps left. It"
        " warns when the checkpoint has no optimizer state, when the trainer ignores it, and when"
        " a pre-emption would lose the whole run or more than an hour.",
        "Resume from the whole checkpoint that the finding names, or use another output folder.",
    ),
    "run.starts-again": Code(
        "The run would overwrite an unfinished run's checkpoints.",
        "Use `train --resume`, or another output folder.",
    ),
    "run.diverged": Code(
        "The loss or the gradients became NaN or infinite.",
        "Lower the learning rate, and use bf16 or float32 rather than fp16.",
    ),
    "run.rehearsal-failed": Code(
        "The trainer failed in the rehearsal. The real libraries refused the model or the"
        " adapter, or failed on a small copy of the model, so they would fail on the real one.",
        "Correct the setting that the error names, or install the tested set of packages.",
    ),
    "run.nodes-differ": Code(
        "A node differs from the others, or fails its own preflight. It fails when the packages,"
        " the recipe or the data differ, and warns when only the driver or the GPU does.",
        "Make the node that is named like the others.",
    ),
    "run.collective-failed": Code(
        "The ranks cannot communicate. A node did not join in time, or an all-reduce failed or"
        " gave wrong sums.",
        "Start the same command on every node, and check the address, the port and the firewall.",
    ),
    "run.port-in-use": Code(
        "Another process holds the ranks' port.",
        "Stop the earlier run, or choose another `--master-port`.",
    ),
    "run.too-many-ranks": Code(
        "Several ranks would share a GPU. The run has more ranks than GPUs, or gives one GPU to"
        " several.",
        "Start one process for each visible GPU.",
    ),
    "run.interrupted": Code(
        "Something outside the run ended it. It was a pre-emption, a time limit, a signal or a"
        " closed terminal.",
        "Resume from the last checkpoint.",
    ),
    "run.over-budget": Code(
        "`--max-hours` or `--max-cost` ended the run early.",
        "Resume from the last checkpoint, if the rest is worth its price.",
    ),
    "run.stalled": Code(
        "The run was silent and idle for too long. `--stall-minutes` sets the limit.",
        "See where each rank waits with `py-spy dump`, and resume from the last checkpoint.",
    ),
    "run.unfinished": Code(
        "The log stops early, and names no error.",
        "If the run is over, diagnose its stderr, the scheduler's log and `dmesg` too.",
    ),
    "run.script-error": Code(
        "Your own code raised an exception. It may have called a library that refused the call.",
        "Correct the line that the finding names.",
    ),
    "run.file-missing": Code(
        "A file that the run opens does not exist.",
        "Correct the path, or copy the file to that machine.",
    ),
    "run.tracker": Code(
        "A tracker, such as wandb, failed. It could not log in or reach its server.",
        "Log in on that machine, or turn the tracker off.",
    ),
    "run.unknown": Code(
        "The run failed, and no known cause fits.",
        "Start from the first error, which the finding shows.",
    ),
    "engine.crashed": Code(
        "The engine crashed or ran out of time. It may have exited with an error, or been killed.",
        "Follow its message. For a crash, build with `SANITIZE=address,undefined` and run again.",
    ),
    "engine.garbled": Code(
        "The engine's telemetry cannot be read. It is cut off or malformed, or lacks a figure"
        " that it must have.",
        "For a saved log, save all of stdout and stderr. Otherwise fix the engine or its parser.",
    ),
    "engine.wrong-logits": Code(
        "The logits differ from PyTorch's. They are missing, not finite, or further off than the"
        " limits allow.",
        "Fix the format, kernels or path that the finding names.",
    ),
    "engine.lossy-quantization": Code(
        "Quantization changed the export too much. The file is over 0.1 nats (KL) from the"
        " unquantized model.",
        "Export again in a finer format. Small models lose the most to `q4_0`.",
    ),
    "engine.nondeterministic": Code(
        "Two identical runs gave different results. With the same input and seed, their tokens,"
        " logits or hit rates differ.",
        "Look for a race, a sum whose order depends on the threads, or an unseeded generator.",
    ),
    "engine.wrong-sample": Code(
        "The engine's tokens do not follow its own logits at the temperature and top-p given.",
        "Fix the sampler, or the way that its flags reach it.",
    ),
    "engine.wrong-behaviour": Code(
        "A flag, a stop token, a refusal or a figure of the telemetry is not as documented.",
        _BISECT,
    ),
    "engine.cache-not-lru": Code(
        "The expert cache's hits, misses or bytes read differ from those of an LRU list.",
        "Look at which expert is evicted, and at what is counted.",
    ),
    "engine.cache-changes-output": Code(
        "A smaller expert cache gave different tokens or logits.",
        "Look for a slot that is used before it is read, or overwritten while in use.",
    ),
    "engine.cache-ineffective": Code("A larger expert cache hits no more often.", _BISECT),
    "engine.bad-profile": Code(
        "The profile's phases do not add up. A phase may also be missing or negative.",
        "Look for time that is charged twice or not at all.",
    ),
    "engine.too-slow": Code(
        "Even the fastest repeat decoded below the floor.",
        "`bench` shows where the time goes; `engine.thresholds.tiny_tok_s_floor` moves the floor.",
    ),
    "engine.disk-bound": Code(
        "The engine waited for the disk needlessly. Every expert should have been in memory.",
        _BISECT,
    ),
    "engine.slower": Code(
        "This build is slower than the baseline. Run in turns with it, this build took over 5%"
        " longer, beyond chance.",
        "Fix the change, or accept it with `--save-baseline`.",
    ),
    "engine.more-work": Code(
        "This build does more work than the baseline. It has more cache misses, bytes read or"
        " kernel launches.",
        "Fix the change, or accept it with `--save-baseline`.",
    ),
    "engine.less-work": Code(
        "This build does less work than the baseline. It has fewer cache misses, bytes read or"
        " kernel launches.",
        "If that was meant, keep it with `--save-baseline`.",
    ),
    "cuda.no-toolkit": Code(
        "There is no suitable nvcc. None suits this driver and GPU, or the C++ compiler that it"
        " needs is missing.",
        "Run the command in the finding, or name an nvcc in `CUDACXX`.",
    ),
    "cuda.compile-failed": Code(
        "The CUDA back end does not compile or link.",
        "Fix the source, or use a C++ compiler that this nvcc accepts.",
    ),
    "cuda.no-gpu": Code(
        "`--require-gpu` was given, and there is no GPU.", "Use a machine with one."
    ),
    "cuda.init-failed": Code("The engine could not use the GPU.", "`preflight` finds the cause."),
    "cuda.silent-fallback": Code(
        "The engine silently fell back to the CPU. It was asked for the GPU, and reported success.",
        _BISECT,
    ),
    "cuda.not-resident": Code(
        "The model is not wholly on the GPU. Some dense tensors are not in device memory, or no"
        " kernel was launched.",
        _BISECT,
    ),
    "cuda.wrong-kernel": Code(
        "A CUDA kernel gives a wrong result. Run alone, the operation differs from its definition.",
        "Fix the kernel that the finding names. If only the real GPU fails, try another one.",
    ),
    "cuda.disagrees": Code(
        "The CUDA and CPU back ends disagree. They give different logits or top tokens for the"
        " same input.",
        "If the CPU regression passes, the fault is in the CUDA back end or the GPU.",
    ),
    "hardware.failed": Code(
        "A gpuready command failed in `nox -s hardware`. It crashed or gave a wrong result.",
        "Report it, with the JSON record.",
    ),
    "hardware.mispredicted": Code(
        "A run's memory or time was not as predicted. `nox -s hardware` compares them, and fails"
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
