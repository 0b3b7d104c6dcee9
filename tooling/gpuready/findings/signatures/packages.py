"""Errors of packages that are missing, or that do not suit each other."""

from __future__ import annotations

from gpuready.findings.signatures import readers
from gpuready.findings.signatures.signature import NO_CUDA, Signature

_FIX_TORCH = "run `gpuready fix-torch` in that environment"
_TESTED_SET = "install versions that belong together: `gpuready preflight` names a tested set"

SIGNATURES = (
    Signature(
        "torch.numpy",
        "torch was built for NumPy 1, and NumPy 2 is installed",
        ("Numpy is not available|Failed to initialize NumPy: _ARRAY_API",),
        _FIX_TORCH,
    ),
    Signature(
        "torch.numpy",
        "a package was built for NumPy 1, and NumPy 2 is installed",
        ("compiled using NumPy 1.x cannot be run|_ARRAY_API not found",),
        "upgrade the package that the traceback names, or install `numpy<2`",
    ),
    Signature(
        "stack.incompatible",
        "a package was built for another version of NumPy",
        (
            r"numpy\.\w+ size changed|numpy\._?core\.\w+ failed to import",
            r"was removed in the NumPy 2|module 'numpy' has no attribute",
            r"Could not infer dtype of num",
            r"No module named 'numpy\.",
        ),
        "upgrade the package that the traceback names, or install `numpy<2`",
        unless=("torch.numpy",),
    ),
    Signature(
        "torch.shadowed",
        "another copy of a CUDA library is loaded in place of torch's own",
        (
            r"undefined symbol: (?:__nvJitLink|nccl[A-Z]|cublas|cudnn|cuda[A-Z]|cusparse|cupti)",
            r"libcu(?:dnn|blas|sparse|solver)\w*\.so\S* (?:undefined symbol|not defined in file)",
            r"cuDNN version incompatibility|CUDNN_STATUS_(?:SUBLIBRARY_)?VERSION_MISMATCH",
            r"Invalid handle. Cannot load symbol cu",
        ),
        "take the other CUDA folders off LD_LIBRARY_PATH; `gpuready preflight` names them",
    ),
    Signature(
        "stack.bitsandbytes",
        "bitsandbytes has no binary that works here",
        (
            "CUDA Setup failed|bitsandbytes was compiled without GPU",
            "CPU-only version of bitsandbytes",
            r"libbitsandbytes\w*\.so:? (?:undefined symbol|cannot open|not found)",
            "(?:Could not load|Could not find the) bitsandbytes|bitsandbytes library load error",
            r"CUDA binary (?:not )?found at|CUDA is required but not available for bitsandbytes",
            r"Native code method attempted to call|has no attribute 'c(?:quantize|adam|get_)\w*'",
            "are supported by the bitsandbytes",
        ),
        "upgrade bitsandbytes, and unset BNB_CUDA_VERSION",
        unless=NO_CUDA,
    ),
    Signature(
        "stack.bitsandbytes",
        "bitsandbytes does not suit the installed triton or CUDA",
        (r"No module named 'triton\.ops'|lib\w+\.so[.\d]*: cannot open shared",),
        "upgrade bitsandbytes",
        unless=NO_CUDA,
        within="/bitsandbytes/",
    ),
    Signature(
        "torch.companion",
        "a compiled package was built for another torch",
        (
            r"operator torch(?:vision|audio)::\w+ does not exist|Couldn't load custom C\+\+ ops",
            r"PyTorch and torch\w+ were compiled with different CUDA|xFormers can't load C\+\+",
            r"partially initialized module 'torchvision'|xFormers wasn't buil[dt] with CUDA",
            r"undefined symbol: _ZNK?\d+(?:c10|at|torch|caffe2)",
            r"Could not load this library: \S*torch",
        ),
        "reinstall the package that the error names, built for this torch: `gpuready fix-torch`"
        " does it for torch's companions",
        read=readers.built_for_another_torch,
    ),
    Signature(
        "torch.companion",
        "a compiled package was built for another CUDA",
        (r"libcudart\.so[.\d]*: cannot open shared",),
        "reinstall the package that the traceback names, built for this torch's CUDA version",
        within="/(?:flash_attn|xformers|torchvision|torchaudio|vllm)/",
    ),
    Signature(
        "torch.damaged",
        "a library that torch needs is missing",
        (
            r"lib(?:cudnn|cublas|cusparse|nccl|cupti|nvshmem|torch|cufile|cudart|cufft|curand)\w*"
            r"\.so[.\d]*: (?:cannot open shared|file too short)",
            r"lib\w+\.so\S* not found in the system path|Failed to load PyTorch C extensions",
        ),
        _FIX_TORCH,
        unless=("stack.bitsandbytes", "torch.shadowed"),
    ),
    Signature(
        "stack.no-compiler",
        "code is compiled at run time, and the compiler or Python's headers are missing",
        (
            r"Failed to find C compiler|No working C\+\+ compiler",
            r"Python\.h(?:: No such|' not found)",
            r"No such file or directory: '(?:\S*/)?(?:gcc|cc|g\+\+|c\+\+)'",
            r"(?:gcc|cc|c\+\+|g\+\+): (?:command )?not found|cannot execute .cc1|'which', 'c\+\+'",
        ),
        "install build-essential and python3-dev",
    ),
    Signature(
        "stack.no-compiler",
        "Triton could not compile its launcher",
        (r"Command '\['\S*(?:cc|clang)', '\S*(?:main|cuda_utils|launcher)\.c'",),
        "install build-essential and python3-dev, and see that libcuda.so can be found",
        unless=("stack.no-compiler", "driver.", "host.disk"),
    ),
    Signature(
        "stack.no-compiler",
        "an extension is compiled at run time, and there is no CUDA toolkit or ninja",
        (
            "CUDA_HOME (?:does not exist|environment variable is not set)",
            "Ninja is required to load",
            r"No such file or directory: '\S*nvcc'",
        ),
        "install ninja and the CUDA toolkit of torch's version, and set CUDA_HOME",
    ),
    Signature(
        "model.too-new",
        "the installed transformers is older than the model",
        (
            r"does not recognize this architecture|`rope_scaling` must be a dictionary with",
            r"`rope_scaling`'s type field must be|did not match any variant of untagged enum",
            r"Tokenizer class \w+ (?:does not exist or )?is not currently imported",
            r"Unknown quantization type, got|Unrecognized processing class",
        ),
        "upgrade transformers, or name another model",
    ),
    Signature(
        "model.too-new",
        "the installed transformers is older than the model",
        (r"^KeyError: '",),
        "upgrade transformers, or name another model",
        within=r"auto/configuration_auto\.py[^\n]*\z",
    ),
    Signature(
        "stack.renamed-argument",
        "a function does not take an argument that it is given",
        ("got an unexpected keyword argument",),
        read=readers.refused_keyword,
    ),
    Signature(
        "stack.renamed-argument",
        "the program does not take an argument that it is given",
        ("are not used by the HfArgumentParser",),
        "correct or remove the arguments that the message lists",
        read=readers.refused_flags,
    ),
    Signature(
        "stack.incompatible",
        "torch 2.6 and later refuse to unpickle this file by default",
        ("Weights only load failed",),
        "upgrade the package that loads it; in your own code, pass `weights_only=False` to"
        " `torch.load` if you trust the file",
        broad=True,
    ),
    Signature(
        "stack.incompatible",
        "this release of datasets cannot load the dataset",
        (
            r"Dataset scripts are no longer supported|Feature type '\w+' not found",
            r"Invalid pattern: '\*\*'|dataset cached in a LocalFileSystem is not supported",
        ),
        "upgrade datasets and fsspec; a dataset that has a loading script needs `datasets<4`",
    ),
    Signature(
        "stack.incompatible",
        "a compiled package needs a newer C library than this system has",
        (r"(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+\d' not found",),
        "install an older release of the package that the error names, or build it here",
    ),
    Signature(
        "stack.no-compiler",
        "an extension could not be compiled",
        ("Error building extension|Unable to JIT load the",),
        "read the compiler's error above it: nvcc and gcc must suit torch's CUDA version",
        unless=("stack.no-compiler", "stack.incompatible", "host."),
        broad=True,
    ),
    Signature(
        "stack.incompatible",
        "pip found no versions that suit each other",
        ("ResolutionImpossible|package versions have conflicting dependencies",),
        "uninstall or upgrade the package that conflicts",
    ),
    Signature(
        "stack.missing",
        "pip found no release that suits this Python, or could not reach its sources",
        ("No matching distribution found|Could not find a version that satisfies",),
        "check the network and pip's sources, and that the version exists for this Python",
    ),
    Signature(
        "stack.missing",
        "pip's download arrived damaged",
        (r"DO NOT MATCH THE HASHES|Wheel '\S+' located at \S+ is invalid",),
        "run `pip cache purge`",
    ),
    Signature(
        "torch.missing",
        "torch is not installed in that Python",
        (
            "No module named '?torch(?:'|$)",
            "requires the PyTorch library|torchrun: command not found",
        ),
        "activate the environment that has torch, or run `gpuready setup`",
        unless=("torch.", "stack.incompatible"),
    ),
    Signature(
        "stack.incompatible",
        "the installed packages are of versions that do not work together",
        (
            "is required for a normal functioning",
            r"require users to upgrade torch|Descriptors cannot (?:not )?be created directly",
            r"version of Keras is Keras 3|Disabling PyTorch because|CUDAMismatchException",
            r"requires the latest version of bitsandbytes|Found an incompatible version of",
            r"does not match the version torch was compiled with",
        ),
        _TESTED_SET,
        unless=("torch.", "stack.bitsandbytes", *NO_CUDA),
    ),
    Signature(
        "stack.incompatible",
        "a package lacks a name that is asked of it",
        (r"cannot import name '|module '?[\w.]+'? has no attribute",),
        unless=("torch.", "stack.bitsandbytes", *NO_CUDA),
        read=readers.missing_name,
    ),
    Signature(
        "stack.incompatible",
        "a library expects more of another's object than it has",
        (
            r"'(?:\w*Cache|Accelerat\w+|\w*State|\w*Trainer|\w*Arguments|\w*Scaler"
            r"|\w*Optimizer\w*|DeepSpeed\w+|\w*Config)' (?:object )?has no attribute",
        ),
        broad=True,
        read=readers.missing_attribute,
    ),
    Signature(
        "stack.incompatible",
        "the installed accelerate is too old for this transformers",
        ("'AdamW' object has no attribute 'train'",),
        "upgrade accelerate and transformers together",
    ),
    Signature(
        "stack.missing",
        "a module cannot be found",
        ("No module named",),
        unless=NO_CUDA,
        read=readers.missing_module,
    ),
    Signature(
        "stack.missing",
        "a library uses a package that it could not import",
        ("NameError: name '",),
        read=readers.undefined_in_library,
    ),
    Signature(
        "stack.missing",
        "a package that the run needs is not installed",
        (
            "No package metadata was found|PackageNotFoundError|PEFT backend is required",
            r"requires the \S+ library but|seems to be not installed|doesn't seem to be installed",
            r"requires (?:`?accelerate|bitsandbytes)|(?:wandb|tensorboard\w*) to be installed",
            r"(?:deepspeed|accelerate|axolotl|llamafactory-cli): command not found",
            r"DeepSpeed is not (?:available|installed)|requires the following packages that",
            r"you have sentencepiece installed|'hf_transfer' package is not available",
        ),
        "install what the message names, with the Python that starts the run",
        unless=NO_CUDA,
        read=readers.missing_package,
    ),
    Signature(
        "stack.missing",
        "a package that the run needs is not installed",
        (r"pip install|(?:is not|must be) installed|please install",),
        "install what the message names, with the Python that starts the run",
        unless=NO_CUDA,
        within=r"\S",
        broad=True,
        read=readers.missing_package,
    ),
)
