# The including Makefile defines PYTHON, NEWEST_TORCH and setup.
SIMULATED_TORCH ?= $(NEWEST_TORCH)
SIMULATED_VENV ?= .venv-simulated$(addprefix -,$(filter-out $(NEWEST_TORCH),$(SIMULATED_TORCH)))
SIMULATED = $(SIMULATED_VENV)/bin/python -m tests.simulator $(SIMULATED_VENV)/bin/python

.PHONY: setup-simulated test-simulated test-exhaustive differential-steps bench-simulated

# The extension's own copy of the CUDA runtime would go round the simulator.
setup-simulated:
	@command -v nvcc >/dev/null || { echo "The simulator needs CUDA 13's nvcc on PATH."; exit 1; }
	CUDAARCHS=90-virtual CMAKE_ARGS=-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared \
		$(MAKE) setup TORCH=$(SIMULATED_TORCH) VENV=$(SIMULATED_VENV)
	$(SIMULATED) -c pass

test-simulated: setup-simulated ## Run the GPU tests on simulated GPUs, under the newest torch's CUDA build
	$(SIMULATED) -m pytest -m 'gpu and not (hardware or huge or exhaustive)'

test-exhaustive: setup-simulated ## Every call with every fault, place and moment, on them
	$(SIMULATED) -m pytest -m exhaustive

differential-steps: setup-simulated ## Cause 160 faults under hosts that run ahead of their GPUs, with a rank that hears late
	$(SIMULATED) -m tests.faults.differential_steps

bench-simulated: setup-simulated ## Time a training step, the host's part of a call, and healing on them
	$(SIMULATED) -m benchmarks.nccl_step
	$(SIMULATED) -m benchmarks.nccl_host
	$(SIMULATED) -m benchmarks.faults --nccl
