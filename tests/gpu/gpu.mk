# A GPU machine seldom has the development environment. The Python that has torch will do.
GPU_PYTHON = $(shell command -v $(PYTHON) || echo $(BASE_PYTHON))
WHEELS_FOR ?= 3.12
WHEELS_ARCH ?= x86_64

.PHONY: gpu-wheels test-gpu

gpu-wheels: ## Gather in .wheels what test-gpu needs besides torch, for a machine with no network
	$(GPU_PYTHON) -m tests.gpu.staged.offline $(WHEELS_FOR) $(WHEELS_ARCH)

# Values go through the environment, since ONLY may hold quotes and brackets.
test-gpu: ## Build, test and benchmark on real GPUs, with no network. STAGE=NAME runs one stage
	@$(GPU_PYTHON) -m tests.gpu.staged $(STAGE) $(if $(REPORT),--report "$$REPORT") \
		$(if $(MINUTES),--minutes "$$MINUTES") $(if $(ONLY),-k "$$ONLY") \
		$(if $(TOGETHER),--together)
