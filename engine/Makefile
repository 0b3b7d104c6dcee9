# make BUILD=DIR [BACKEND=cpu|emulated|cuda] [CUDA_ARCH="80 90"] [SANITIZE=address,undefined]
#
# Builds DIR/BACKEND/gpuready-engine and DIR/BACKEND/check-kernels. Every build has the CPU back
# end, and builds in one DIR share its objects. Give different flags a different DIR.

BACKEND ?= cpu
CUDA_ARCH ?= 80
NVCC ?= nvcc

ifeq ($(BUILD),)
$(error set BUILD to a folder for the objects, as in: make BUILD=../.gpuready/engine)
endif
ifeq ($(filter $(BACKEND),cpu emulated cuda),)
$(error BACKEND is cpu, emulated or cuda, not '$(BACKEND)')
endif

WARNINGS := -Wall -Wextra -Wshadow -Werror
# Without contraction, a result cannot depend on where the compiler chose to fuse.
COMMON := -O2 $(WARNINGS) -pthread -ffp-contract=off -fno-math-errno -MMD -MP
ifneq ($(SANITIZE),)
COMMON += -g -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
LDFLAGS += -fsanitize=$(SANITIZE)
endif
C_ONLY := -std=c11 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -Wstrict-prototypes -ftree-vectorize

SOURCES := $(filter-out src/main.c src/backend.c,$(wildcard src/*.c src/cpu/*.c))
ifeq ($(filter x86_64%,$(shell $(CC) -dumpmachine)),)
SOURCES := $(filter-out src/cpu/kernels_avx%,$(SOURCES))
else
$(BUILD)/src/cpu/kernels_avx2.o: C_ONLY += -mavx2 -mfma -mf16c
$(BUILD)/src/cpu/kernels_avx512.o: C_ONLY += -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
endif

OUT := $(BUILD)/$(BACKEND)
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o) $(OUT)/backend.o
LINK = $(CC) -pthread $(LDFLAGS)

ifeq ($(BACKEND),emulated)
OBJECTS += $(OUT)/device.o $(OUT)/emulator.o
LINK = $(CXX) -pthread $(LDFLAGS)
else ifeq ($(BACKEND),cuda)
OBJECTS += $(OUT)/gpu.o
# nvcc ignores CXX, and wants the compiler alone, without a wrapper or flags.
HOST_CXX := $(if $(filter default,$(origin CXX)),,$(lastword $(filter-out -%,$(CXX))))
RUN_NVCC = "$(NVCC)" $(HOST_CXX:%=-ccbin %) -Wno-deprecated-gpu-targets $(NVCC_FLAGS)
LINK = $(RUN_NVCC) -Xcompiler -pthread
endif

.DEFAULT_GOAL := all
.PHONY: all bandwidth
.DELETE_ON_ERROR:
all: $(OUT)/gpuready-engine $(OUT)/check-kernels
bandwidth: $(OUT)/bandwidth

$(OUT)/gpuready-engine: $(BUILD)/src/main.o
$(OUT)/check-kernels: $(BUILD)/tests/check_kernels.o
$(OUT)/bandwidth: $(BUILD)/tests/bandwidth.o
# Renamed into place, so that a running engine is never overwritten nor a broken one left.
$(OUT)/gpuready-engine $(OUT)/check-kernels $(OUT)/bandwidth: $(OBJECTS)
	$(LINK) $^ -lm -o $@.partial
	mv $@.partial $@

$(BUILD)/%.o: %.c Makefile
	@mkdir -p $(@D)
	$(CC) $(C_ONLY) $(COMMON) $(CFLAGS) -c $< -o $@

$(OUT)/backend.o: src/backend.c Makefile
	@mkdir -p $(@D)
	$(CC) $(C_ONLY) $(COMMON) $(CFLAGS) \
	    $(if $(filter cpu,$(BACKEND)),,-DDEVICE_BACKEND='"$(BACKEND)"') -c $< -o $@

# The kernels read bytes as words, and a shadow stack would forbid the jumps between fibers.
$(OUT)/emulator.o: src/cuda/emulator.cpp Makefile
$(OUT)/device.o: src/cuda/backend.cu Makefile
$(OUT)/emulator.o $(OUT)/device.o:
	@mkdir -p $(@D)
	$(CXX) -std=c++17 $(COMMON) $(CXXFLAGS) -fno-strict-aliasing -fcf-protection=none \
	    -x c++ -c $< -o $@

# Machine code only: PTX from a toolkit newer than the driver would fail to load.
$(OUT)/gpu.o: src/cuda/backend.cu $(wildcard src/*.h src/cuda/*.cuh) Makefile
	@mkdir -p $(@D)
	$(RUN_NVCC) -std=c++17 -O3 -fmad=false -Werror all-warnings \
	    $(foreach flag,$(filter-out -Wshadow,$(WARNINGS)) -Wno-unused-function,-Xcompiler $(flag)) \
	    $(foreach arch,$(CUDA_ARCH),-gencode arch=compute_$(arch),code=sm_$(arch)) -c $< -o $@

-include $(wildcard $(BUILD)/*/*.d $(BUILD)/src/cpu/*.d)
