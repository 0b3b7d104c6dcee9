"""Errors of the host, the scheduler and the network between ranks."""

from __future__ import annotations

from gpuready.findings.signatures.signature import ANYTHING, UNKNOWN, Signature

_MORE_SHM = "start the container with `--shm-size=8g` or `--ipc=host`"
_LESS_RAM = (
    "give the job more RAM, or use fewer data-loader workers and less CPU offloading, and load the"
    " model straight onto the GPU"
)
_RESUME = "{resume}"

LAUNCHER = Signature(
    UNKNOWN,
    "a process failed, and the log holds only its launcher's report",
    (
        r"ChildFailedError|failed \(exitcode: |exits with return code = -?[1-9]",
        r"CalledProcessError|Process(?:Exited|Raised)Exception|terminate called",
        r"exited with (?:exit )?(?:code|status) [1-9]|mpirun (?:detected|noticed) that",
        r"was killed by signal|Aborted \(core dumped",
    ),
    "find that process's own error, above this line or in its own log, and diagnose that",
    role="symptom",
)

SIGNATURES = (
    Signature(
        "host.shm",
        "shared memory ran out",
        (
            r"insufficient shared memory|out of shared memory|killed by signal: Bus error",
            r"unable to write to file </torch_|unable to allocate shared memory",
            r"/dev/shm\S* ?:? No space left|No space left on device:? .?/dev/shm",
            "Couldn't allocate shared memory",
            r"(?:creating|attaching to) shared memory segment|failed to extend /dev/shm",
            r"posix_fallocate failed ?: No space|shm\w*\.(?:cc|h):\d+ NCCL WARN",
        ),
        _MORE_SHM,
    ),
    Signature(
        "host.shm",
        "shared memory ran out",
        ("No space left",),
        _MORE_SHM,
        within=r"multiprocess\w*/(?:synchronize|shared_memory|heap)\.py|in _share_f\w+_cpu_",
    ),
    Signature(
        "host.disk",
        "a disk or a quota is full",
        (
            r"No space left|Disk quota exceeded|Quota exceeded \(os error|StorageFull|ENOSPC",
            "Not enough (?:free )?disk space|database or disk is full|FilesystemQuotaExceeded",
            "low on resource: ephemeral-storage|ephemeral local storage usage exceeds",
        ),
        "free some space on that disk",
        unless=("host.shm",),
    ),
    Signature(
        "host.disk",
        "a file could not be written whole, which most often means a full disk",
        (
            "basic_ios::clear: iostream error",
            r"PytorchStreamWriter failed writing",
            r"unexpected pos \d+ vs \d+|Errno 27\] File too large",
        ),
        "free some space on the disk of {output_dir}, or keep fewer checkpoints",
    ),
    Signature(
        "host.disk",
        "the disk cannot be written",
        (r"Errno 30\] Read-only file system",),
        "move {output_dir} and HF_HOME to a disk that can be written",
    ),
    Signature(
        "host.ram",
        "the host's memory ran out, and the kernel killed a process",
        (
            r"oom[-_]kill events?|OOM ?Killed|invoked oom-killer",
            r"out of memory: Kill(?:ed)? process",
            r"tasks? [\d,-]+: Out Of Memory|Exceeded (?:job|step) memory limit|TERM_MEMLIMIT",
            "node running low on memory|low on resource: memory|killed due to memory pressure",
        ),
        _LESS_RAM,
        role="fatal",
    ),
    Signature(
        "host.ram",
        "the host's memory ran out",
        (
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|Cannot allocate memory",
            r"(?:^|[ .])(?:_?Array|Arrow)?MemoryError\b|std::bad_alloc",
            r"memory allocation of \d+ bytes failed|The paging file is too small",
        ),
        _LESS_RAM,
    ),
    Signature(
        "run.interrupted",
        "the job reached its time limit",
        (r"DUE TO TIME LIMIT|TERM_RUNLIMIT|walltime \d+ exceeded limit|DeadlineExceeded",),
        f"ask for more time, and {_RESUME}",
        role="fatal",
    ),
    Signature(
        "run.interrupted",
        "the job was preempted, or its node was taken away",
        (
            "DUE TO (?:PREEMPTION|JOB REQUEUE|NODE FAILURE)|job is preempted|TERM_PREEMPT",
            r"(?:instance|pod|node|VM|job) (?:was|is being|has been) (?:preempted|evicted)",
            r"spot (?:instance )?(?:interruption|termination) notice|Preempted by",
        ),
        _RESUME,
        role="fatal",
    ),
    Signature(
        "run.interrupted",
        "its terminal was closed",
        (r"got signal: 1\b|Received (?:Signals\.)?(?:1|SIGHUP)\b|^Hangup\b|by signal 1 \(",),
        f"inside tmux, since torchrun stops on a hang-up even under nohup, {_RESUME}",
        role="fatal",
    ),
    Signature(
        "run.interrupted",
        "it was told to stop",
        (
            r"SignalException: |Received \S+ death signal|^KeyboardInterrupt|Detected KeyboardInt",
            r"(?:JOB|STEP) \S+ ON \S+ CANCELLED AT|(?:^|\d +)Terminated(?:$|  )",
            r"(?:Received|Caught|Got) (?:signal:? )?SIG(?:TERM|INT)|SIGTERM received",
            r"(?:interrupted|cancell?ed|stopped|aborted) by (?:the )?user|TERM_OWNER",
            r"was killed by signal (?:2|15) \(|failed \(exitcode: -15\)|exit (?:code|status) 143\b",
        ),
        _RESUME,
        role="fatal",
        unless=("run.interrupted", "host.ram"),
    ),
    Signature(
        "run.port-in-use",
        "another process holds the port on which the ranks meet",
        ("Address already in use|EADDRINUSE|but another process is utilizing it",),
        "stop the earlier run that holds it, or choose another with `--master-port`"
        " (`--main_process_port` for accelerate)",
    ),
    Signature(
        "host.ram",
        "a process got SIGKILL, which most often comes from the kernel when RAM runs out",
        (
            r"(?:^|\]|\d +|task \d+: )Killed(?:$|  | \w*python| torchrun)",
            r"killed by signal:? Killed",
            r"exit ?code *:? *(?:-9|137)\b|return code = -9\b|exited with (?:code|status) 137",
            r"(?:died with <Signals\.|terminated with signal |Signal 9 \()SIGKILL|by signal 9 \(",
            "Worker unexpectedly exits with a connection error code 2",  # Ray's
            r"on signal 9 \(Killed|non-zero exit status 137",
        ),
        f"see whether `dmesg` names the OOM killer; if so, {_LESS_RAM}",
        role="fatal",
        unless=("run.interrupted", "run.stalled", "host.ram", "gpu.unhealthy"),
    ),
    Signature(
        "host.ram",
        "the notebook's kernel died, which most often means that RAM ran out",
        (
            "The Kernel crashed while executing|kernel appears to have died|DeadKernelError",
            "session crashed after using all|notebook tried to allocate more memory",
        ),
        _LESS_RAM,
        role="fatal",
        unless=("gpu.", "torch.", "host."),
    ),
    Signature(
        "host.shm",
        "a process got SIGBUS, which most often means that shared memory ran out",
        (r"(?:^|\d +|error: )Bus error|signal 7 \((?:SIGBUS|Bus)|exit ?code *:? *-7\b",),
        _MORE_SHM,
        role="fatal",
        unless=("host.",),
    ),
    Signature(
        "run.collective-failed",
        "the ranks could not reach each other",
        (
            r"socket\w* ?: ?Connect to \S+ (?:failed|returned)|Bootstrap ?: no socket interface",
            r"client socket has (?:timed out|failed to connect to any)|Gloo connectFullMesh failed",
            r"Timed out (?:after \d+ seconds waiting for clients|initializing process group)",
            r"Rendezvous(?:Timeout|Connection)Error|NET/IB ?: Got completion",
            r"Call to ibv_\w+ failed|connection to the C10d store has failed",
        ),
        "start the same command on every node, open the firewall between them, and name their"
        " shared network in NCCL_SOCKET_IFNAME",
        unless=ANYTHING,
    ),
    Signature(
        "run.collective-failed",
        "a rank waited for the others until its time ran out",
        (
            r"collective operation time(?:d )?out|ran for \d+ milliseconds before timing out",
            r"watchdog got stuck|Timed out waiting \d+ms|timed out in monitoredBarrier",
            r"Socket Timeout|wait timeout after \d+ms|failed to pass monitoredBarrier",
        ),
        "find the rank that is missing, with `py-spy dump`: every rank must take the same steps."
        " Raise the timeout if one has slow work of its own; for a hang at the first step, try"
        " NCCL_P2P_DISABLE=1",
        role="fatal",
        unless=ANYTHING,
    ),
    Signature(
        "run.collective-failed",
        "a rank lost its connection to another",
        (
            r"Connection closed by (?:remote )?peer|pair\.cc:\d+\] (?:Read|Write)v? ",
            r"nccl(?:System|Remote|Internal)Error",
            r"remote process exit|NCCL communicator was aborted",
            r"Failed to recv, got 0 bytes|Dist(?:Network|Store)Error|unhandled system error",
        ),
        "diagnose the logs of the other ranks and nodes too, from a run with NCCL_DEBUG=WARN",
        role="symptom",
    ),
    Signature(
        UNKNOWN,
        "a process crashed in native code",
        (
            r"Segmentation fault|SIGSEGV|Illegal instruction|Floating point exception",
            r"exit ?code *:? *-(?:4|8|11)\b|Fatal Python error",
        ),
        "run again with PYTHONFAULTHANDLER=1 to see where",
        role="fatal",
        unless=("torch.", "gpu.", "host."),
    ),
    Signature(
        UNKNOWN,
        "a worker process died",
        (
            r"DataLoader worker \(pid|BrokenProcessPool",
            r"subprocesses has abruptly died|Pin memory thread exited|ActorDiedError",
            r"^(?:ConnectionResetError|BrokenPipeError|EOFError$)|ncclUnhandledCudaError",
            r"NCCL error in|DistBackendError",
        ),
        role="symptom",
    ),
    LAUNCHER,
)
