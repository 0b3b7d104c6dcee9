# The torch builds that a plan may choose, and the training stacks tested with them.
#
# This table only proposes. Whatever is downloaded is judged from its own files before it is
# installed, and a release that is not listed can still be asked for with --torch.

# Compute capabilities with binary code, from PyTorch's build configuration.
architectures:
  - &kepler_to_hopper "3.7 5.0 6.0 7.0 7.5 8.0 8.6 9.0"
  - &maxwell_to_hopper "5.0 6.0 7.0 7.5 8.0 8.6 9.0"
  - &volta_to_blackwell "7.0 7.5 8.0 8.6 9.0 10.0 12.0"
  - &turing_to_blackwell "7.5 8.0 8.6 9.0 10.0 12.0"
  - &arm_hopper "8.0 9.0"
  - &arm_blackwell "8.0 9.0 10.0 12.0"
  - &arm_thor "8.0 9.0 10.0 11.0 12.0"

# `versions` maps each torch to its torchvision. `plain` is the variant of the wheel without a
# label, which is what pip's default index holds. Every release also has a `cpu` variant.
releases:
  - versions: {2.1.0: 0.16.0, 2.1.1: 0.16.1, 2.1.2: 0.16.2}
    python: ["3.8", "3.11"]
    glibc: "2.17"
    x86_64: &until_2_3 {plain: cu121, cuda: {cu118: *kepler_to_hopper, cu121: *maxwell_to_hopper}}
  - versions: {2.2.0: 0.17.0, 2.2.1: 0.17.1, 2.2.2: 0.17.2, 2.3.0: 0.18.0, 2.3.1: 0.18.1}
    python: ["3.8", "3.12"]
    glibc: "2.17"
    x86_64: *until_2_3
  - versions: {2.4.0: 0.19.0, 2.4.1: 0.19.1}
    python: ["3.8", "3.12"]
    glibc: "2.17"
    x86_64:
      plain: cu121
      cuda: &until_2_5 {cu118: *kepler_to_hopper, cu121: *maxwell_to_hopper, cu124: *maxwell_to_hopper}
    aarch64: {plain: cpu, cuda: {cu124: "9.0"}}
  - versions: {2.5.0: 0.20.0, 2.5.1: 0.20.1}
    python: ["3.9", "3.12"]
    glibc: "2.17"
    x86_64: {plain: cu124, cuda: *until_2_5}
    aarch64: {plain: cpu, cuda: {cu124: "9.0"}}
  - versions: {2.6.0: 0.21.0}
    python: ["3.9", "3.13"]
    glibc: "2.17"
    newer_glibc: {cu126: "2.28"}
    x86_64:
      plain: cu124
      cuda: {cu118: *kepler_to_hopper, cu124: *maxwell_to_hopper, cu126: *maxwell_to_hopper}
  - versions: {2.7.0: 0.22.0, 2.7.1: 0.22.1}
    python: ["3.9", "3.13"]
    x86_64:
      plain: cu126
      cuda: {cu118: *kepler_to_hopper, cu126: *maxwell_to_hopper, cu128: *turing_to_blackwell}
    aarch64: {plain: cpu, cuda: {cu128: "9.0 10.0 12.0"}}
  - versions: {2.8.0: 0.23.0}
    python: ["3.9", "3.13"]
    x86_64:
      plain: cu128
      cuda: {cu126: *maxwell_to_hopper, cu128: *volta_to_blackwell, cu129: *volta_to_blackwell}
  - versions: {2.9.0: 0.24.0, 2.9.1: 0.24.1, 2.10.0: 0.25.0}
    python: ["3.10", "3.14"]
    x86_64:
      plain: cu128
      cuda: {cu126: *maxwell_to_hopper, cu128: *volta_to_blackwell, cu130: *turing_to_blackwell}
    aarch64: {plain: cpu, cuda: {cu126: *arm_hopper, cu128: *arm_blackwell, cu130: *arm_thor}}
  - versions: {2.11.0: 0.26.0}
    python: ["3.10", "3.14"]
    x86_64:
      plain: cu130
      cuda: {cu126: *maxwell_to_hopper, cu128: *turing_to_blackwell, cu130: *turing_to_blackwell}
    aarch64: {plain: cu130, cuda: {cu126: *arm_hopper, cu128: *arm_blackwell, cu130: *arm_thor}}
  - versions: {2.12.0: 0.27.0, 2.12.1: 0.27.1, 2.13.0: 0.28.0, 2.14.0: 0.29.0, 2.14.1: 0.29.1}
    python: ["3.10", "3.14"]
    x86_64:
      plain: cu130
      cuda: {cu126: *maxwell_to_hopper, cu130: *turing_to_blackwell, cu132: *turing_to_blackwell}
    aarch64: {plain: cu130, cuda: {cu126: *arm_hopper, cu130: *arm_thor, cu132: *arm_thor}}

# torchaudio had torch's own version until its last release, which has only these variants.
last_torchaudio: {version: 2.11.0, variants: [cpu, cu126, cu128, cu130]}

cpu_torch: 2.13.0+cpu
last_for_intel_macs: 2.2.2

# The first set whose `torch` and `python` are old enough applies. `nox -s slow` trains with each.
stacks:
  - torch: "2.13"
    python: "3.11"
    pins:
      transformers: 5.27.1
      trl: 1.20.0
      peft: 0.22.0
      bitsandbytes: 0.50.2
      accelerate: 1.16.0
      datasets: 5.2.0
  - torch: "2.5"
    python: "3.11"
    pins:
      transformers: 5.18.0
      trl: 1.16.0
      peft: 0.22.0
      bitsandbytes: 0.50.2
      accelerate: 1.15.0
      datasets: 5.2.0
  - torch: "2.5"
    python: "3.10"
    pins:
      transformers: 5.18.0
      trl: 1.14.2
      peft: 0.21.3
      bitsandbytes: 0.50.2
      accelerate: 1.15.0
      datasets: 5.2.0

# The releases that `setup` installs, and what a plan must know of each before it is there. TRL is
# part of the stacks above. `extras` are the ranges that a release declares for optional packages.
trainers:
  axolotl:
    version: 0.19.0
    python: "3.10"
    module: axolotl.train
    needs: ["torch>=2.11.0,<=2.13.0"]
    extras: {deepspeed: ">=0.18.6,<0.19.0", lomo-optim: "==0.1.1", torch-optimi: "==0.2.1"}
  llamafactory:
    version: 0.9.5
    python: "3.11"
    module: llamafactory.train.tuner
    needs: ["torch>=2.4.0", torchvision, torchaudio]
    extras: {}

flash_attn: 2.8.3
