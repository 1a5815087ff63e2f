# The extension's targets. The including Makefile defines PYTHON.
EXTENSION_BUILD := build/extension
EXTENSION_SOURCES = $(shell find extension tests/simulator -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# Tools that pip has installed beside this Python come first.
WITH_TOOLS = PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH"

.PHONY: extension lint-extension format-extension

extension: ## Build the extension into the checkout, with no network
	$(WITH_TOOLS) cmake -S extension -B $(EXTENSION_BUILD) -DCMAKE_BUILD_TYPE=Release \
		-DNBDIST_REQUIRED=ON -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	$(WITH_TOOLS) cmake --build $(EXTENSION_BUILD) --parallel 4
	$(WITH_TOOLS) cmake --install $(EXTENSION_BUILD) --prefix .

lint-extension:
	$(WITH_TOOLS) clang-format --dry-run --Werror $(EXTENSION_SOURCES)

format-extension:
	$(WITH_TOOLS) clang-format -i $(EXTENSION_SOURCES)
