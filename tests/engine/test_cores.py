"""The default number of threads, with a folder standing in for the container's cgroup."""

import os
import subprocess

import pytest

from gpuready.engine.build import source_folder

PROGRAM = """
#include <stdio.h>
#include "base.h"
FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) { return __real_fopen(path + 1, mode); }
int main(void) { return printf("%d", available_cores()) < 0; }
"""
ALL = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def count_cores(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("cores"), source_folder() / "src"
    (folder / "main.c").write_text(PROGRAM)
    flags = ["-D_GNU_SOURCE", f"-I{sources}", "-Wl,--wrap=fopen", "-o", folder / "count"]
    subprocess.run(["cc", *flags, folder / "main.c", sources / "base.c"], check=True)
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
    ],
)
def test_a_container_counts_only_its_share(count_cores, tmp_path, files, cores):
    cgroup = tmp_path / "sys/fs/cgroup"
    (cgroup / "cpu").mkdir(parents=True)
    for name, text in files.items():
        (cgroup / name).write_text(text + "\n")
    assert int(subprocess.check_output([count_cores], cwd=tmp_path)) == cores
