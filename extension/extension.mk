# The extension's targets. The including Makefile defines PYTHON.
EXTENSION_BUILD := build/extension
EXTENSION_SOURCES = $(shell find extension -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# Tools that pip has installed beside this Python come first.
WITH_TOOLS = PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH"

.PHONY: extension lint-extension format-extension test-gpu

extension: ## Build the extension into the checkout, with no network
	$(WITH_TOOLS) cmake -S extension -B $(EXTENSION_BUILD) -DCMAKE_BUILD_TYPE=Release \
		-DNBDIST_REQUIRED=ON -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	$(WITH_TOOLS) cmake --build $(EXTENSION_BUILD) --parallel 4
	$(WITH_TOOLS) cmake --install $(EXTENSION_BUILD) --prefix .

lint-extension:
	$(WITH_TOOLS) clang-format --dry-run --Werror $(EXTENSION_SOURCES)

format-extension:
	$(WITH_TOOLS) clang-format -i $(EXTENSION_SOURCES)

test-gpu: extension ## Build, test and benchmark on this machine's GPUs, with no network
	@$(PYTHON) -c 'import sys, torch; from nbdist.group.transports import native; \
		torch.cuda.is_available() or sys.exit("torch sees no GPU."); \
		native.has_cuda() or sys.exit("No nvcc was found. Set CUDACXX, and delete $(EXTENSION_BUILD)."); \
		print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), "with torch", torch.__version__)'
	$(PYTHON) -m pytest -m 'gpu and not huge'; tests=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tests
