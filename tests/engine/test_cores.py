"""The default number of threads, with a folder standing in for the container's cgroup."""

import os
import subprocess

import pytest

from gpuready.engine.build import source_folder

PROGRAM = """
#include <stdio.h>
#include "host.h"
FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) { return __real_fopen(path + 1, mode); }
int main(void) { return printf("%d", available_cores()) < 0; }
"""
OWN = "../../../proc/self/cgroup"
ALL = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def count_cores(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("cores"), source_folder() / "src"
    (folder / "main.c").write_text(PROGRAM)
    flags = ["-D_GNU_SOURCE", f"-I{sources}", "-Wl,--wrap=fopen", "-o", folder / "count"]
    subprocess.run(["cc", *flags, folder / "main.c", sources / "host.c"], check=True)
    return folder / "count"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, ALL),
        ({"cpu.max": "max 100000"}, ALL),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "150000 100000"}, min(ALL, 2)),
        ({"cpu.max": "900000000 100000"}, ALL),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ALL),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({OWN: "0::/slurm/job_7/step_0", "slurm/job_7/step_0/cpu.max": "100000 100000"}, 1),
        ({OWN: "0::/slurm/job_7/step_0", "slurm/job_7/cpu.max": "100000 100000"}, 1),
        ({OWN: "0::/slurm/job_7", "slurm/job_8/cpu.max": "100000 100000"}, ALL),
        ({OWN: "0::/the/hosts/name", "cpu.max": "100000 100000"}, 1),
        (
            {
                OWN: "4:cpu,cpuacct:/job_7\n3:cpuset:/other\n0::/",
                "cpu/job_7/cpu.cfs_quota_us": "50000",
                "cpu/job_7/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_a_container_or_a_job_counts_only_its_share(count_cores, tmp_path, files, cores):
    (cgroup := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in files.items():
        (cgroup / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup / name).write_text(text + "\n")
    assert int(subprocess.check_output([count_cores], cwd=tmp_path)) == cores
