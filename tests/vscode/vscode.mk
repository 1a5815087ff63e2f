# The including Makefile defines PYTEST and setup.
# Microsoft's marketplace serves only its own builds of VS Code, so the extensions are built here.
VSCODE = build/vscode
VSCODE_GIT = https://github.com/microsoft/$(@F)
VSCODE_PATH = export PATH="$(abspath $(VSCODE))/server/bin:$$PATH"
VSCODE_NPM = npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
commit-vscode-jupyter = 3d24702e0e3a7258a163979a9c8b2585e9f43674
commit-vscode-notebook-renderers = 82edc1f00b39ef8eb9c59877aaef1b2183d2be83
commit-vscode-python = 757def8f844b2241f041c1d74435740fa621a8c5

.PHONY: setup-vscode

setup-vscode: setup $(VSCODE)/.jupyter $(VSCODE)/.renderers $(VSCODE)/.python

part-vscode: setup-vscode
	$(PYTEST) tests/vscode

$(VSCODE)/server:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, for code-server."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge code-server=4.114.0

$(VSCODE)/vscode-%:
	rm -rf $@.part
	git clone --quiet --no-checkout --filter=blob:none $(VSCODE_GIT) $@.part
	git -C $@.part sparse-checkout set --no-cone '/*' '!/src/test' '!/images/*.gif'
	git -C $@.part checkout --quiet $(commit-$(@F))
	mv $@.part $@

# As for the web, its set-up downloads no ZeroMQ: npm's package has one.
$(VSCODE)/.jupyter: | $(VSCODE)/server $(VSCODE)/vscode-jupyter
	$(VSCODE_PATH) && cd $(VSCODE)/vscode-jupyter && $(VSCODE_NPM) && \
		VSC_VSCE_TARGET=web node build/ci/postInstall.js && \
		VSC_VSCE_TARGET=linux-x64 npm run esbuild-release
	touch $@

$(VSCODE)/.renderers: | $(VSCODE)/server $(VSCODE)/vscode-notebook-renderers
	$(VSCODE_PATH) && cd $(VSCODE)/vscode-notebook-renderers && $(VSCODE_NPM) && \
		node build/postInstall.js && npm run compile:extension && \
		npm run build:client -- --no-optimization-minimize --no-devtool
	touch $@

$(VSCODE)/.python: | $(VSCODE)/.jupyter $(VSCODE)/vscode-python
	$(VSCODE_PATH) && cd $(VSCODE)/vscode-python && $(VSCODE_NPM) --omit=dev && \
		../vscode-jupyter/node_modules/.bin/esbuild src/client/extension.ts --bundle \
			--platform=node --packages=external --outfile=out/client/extension.js
	touch $@
