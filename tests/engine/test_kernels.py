import pytest

from gpuready.base import process
from gpuready.engine.build import source_folder
from gpuready.workers.client import parse_messages

OPERATIONS = 15


def check_kernels(engine, *arguments):
    finished = process.run([engine.path.with_name("check-kernels"), engine.backend, *arguments])
    assert [line["passed"] for line in parse_messages(finished.stdout)] == [True] * OPERATIONS
    assert finished.ok


@pytest.mark.parametrize("kernels", ["avx512", "avx2", "portable"])
def test_cpu_operations_match_their_definitions(cpu, kernels):
    if kernels not in cpu.kernel_sets():
        pytest.skip(f"this CPU cannot run the {kernels} kernels")
    check_kernels(cpu, kernels)


def test_emulated_cuda_operations_match_their_definitions(emulated):
    check_kernels(emulated)


MISUSES = """
#include <stdio.h>
#include <string>
#include "emulator.h"
void store(float *out) { out[threadIdx.x] = 1; }
void load(float *at) { float4 wide = *(const float4 *)at; at[0] = wide.w; }
void diverge(float *) { if (threadIdx.x < 7) __syncthreads(); }
int main(int, char **argv) {
    std::string what = argv[1];
    float host[64], *device;
    cudaMalloc((void **)&device, 32 * sizeof(float));
    cudaError_t error = cudaSuccess;
    cudaStream_t stream;
    cudaEvent_t event;
    cudaStreamCreateWithFlags(&stream, 0);
    cudaEventCreate(&event);
    cudaEventRecord(event, stream);
    if (what == "aligned load") emulator::launch(load, 1, 32, device + 4);
    if (what == "misaligned load") emulator::launch(load, 1, 32, device + 2);
    if (what == "early event") error = cudaEventElapsedTime(host, event, event);
    if (what == "upload reused") {
        cudaMemcpyAsync(device, &(host[0] = 1), 4, cudaMemcpyHostToDevice, stream);
        host[0] = 2;
        error = cudaStreamSynchronize(stream);
    }
    if (what == "host reads device") return *(volatile float *)device == 0;
    if (what == "nothing") emulator::launch(store, 1, 32, device);
    if (what == "kernel gets host") emulator::launch(store, 1, 32, +host);
    if (what == "overrun") emulator::launch(store, 1, 64, device);
    if (what == "divergence") emulator::launch(diverge, 1, 32, device);
    if (what == "empty grid") emulator::launch(store, 0, 32, device);
    if (what == "wrong way") error = cudaMemcpyAsync(host, device, 4, cudaMemcpyHostToDevice, 0);
    if (what == "long copy") error = cudaMemcpyAsync(host, device, 256, cudaMemcpyDeviceToHost, 0);
    if (!error) error = cudaGetLastError();
    if (!error) error = cudaFree(device);
    puts(cudaGetErrorName(error));
}
"""


@pytest.fixture(scope="module")
def misuse(tmp_path_factory, emulated):
    folder = tmp_path_factory.mktemp("emulator")
    (folder / "misuse.cpp").write_text(MISUSES)
    include, library = source_folder() / "src/cuda", emulated.path.with_name("emulator.o")
    command = [
        "g++",
        "-std=c++17",
        "-pthread",
        "-I",
        include,
        "misuse.cpp",
        library,
        "-o",
        "misuse",
    ]
    compiled = process.run(command, cwd=folder)
    assert compiled.ok, compiled.stderr
    return lambda what: process.run([folder / "misuse", what], cwd=folder)


@pytest.mark.parametrize(
    ("what", "error"),
    [
        ("nothing", "cudaSuccess"),
        ("aligned load", "cudaSuccess"),
        ("misaligned load", "cudaErrorMisalignedAddress"),
        ("early event", "cudaErrorNotReady"),
        ("upload reused", "cudaErrorInvalidValue"),
        ("kernel gets host", "cudaErrorIllegalAddress"),
        ("overrun", "cudaErrorIllegalAddress"),
        ("divergence", "cudaErrorLaunchFailure"),
        ("empty grid", "cudaErrorInvalidConfiguration"),
        ("wrong way", "cudaErrorInvalidValue"),
        ("long copy", "cudaErrorInvalidValue"),
    ],
)
def test_the_emulator_refuses_what_a_gpu_would_get_wrong(misuse, what, error):
    assert misuse(what).stdout.strip() == error


def test_the_host_cannot_read_emulated_device_memory(misuse):
    assert "Segmentation fault" in misuse("host reads device").ending
