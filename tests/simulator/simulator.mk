# The including Makefile defines PYTHON, NEWEST_TORCH and setup.
SIMULATED_TORCH ?= $(NEWEST_TORCH)
SIMULATED_VENV ?= .venv-simulated$(addprefix -,$(filter-out $(NEWEST_TORCH),$(SIMULATED_TORCH)))
SIMULATED = $(SIMULATED_VENV)/bin/python -m tests.simulator $(SIMULATED_VENV)/bin/python

.PHONY: setup-simulated bench-simulated

# The extension's own copy of the CUDA runtime would go round the simulator.
setup-simulated: ## Create an environment with the newest torch's CUDA build, for the GPU simulator
	@command -v nvcc >/dev/null || { echo "The simulator needs CUDA 13's nvcc on PATH."; exit 1; }
	CUDAARCHS=90-virtual CMAKE_ARGS=-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared \
		$(MAKE) setup TORCH=$(SIMULATED_TORCH) VENV=$(SIMULATED_VENV)
	$(SIMULATED) -c pass

bench-simulated: setup-simulated ## Time a training step, the host's part of a call, and healing on them
	$(SIMULATED) -m benchmarks.nccl_step
	$(SIMULATED) -m benchmarks.nccl_host
	$(SIMULATED) -m benchmarks.faults --nccl
