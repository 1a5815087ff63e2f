# The including Makefile defines NEWEST_TORCH, SIMULATED_VENV and setup-simulated.
OLDEST_TORCH = 2.10.0
NEWEST_PYTHON = 3.15
NEWEST_PYTHON_HOME = $(abspath build/python$(NEWEST_PYTHON))

.PHONY: test-newest test-versions test-oldest-torch test-newest-python

test-newest: setup-simulated ## The fault, model and snapshot tests on CPU ranks, under the newest torch
	CUDA_VISIBLE_DEVICES= $(SIMULATED_VENV)/bin/python -m pytest -m 'newest and not (huge or libraries)'

test-versions: test-oldest-torch test-newest-python ## The GPU tests on the oldest torch, and the quick tests on the newest Python

test-oldest-torch:
	$(MAKE) test-simulated SIMULATED_TORCH=$(OLDEST_TORCH)

$(NEWEST_PYTHON_HOME)/bin/python:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, for Python $(NEWEST_PYTHON)."; exit 1; }
	micromamba create --quiet --yes --prefix $(NEWEST_PYTHON_HOME) --channel conda-forge pip \
		'python=$(NEWEST_PYTHON).*=*_cp$(subst .,,$(NEWEST_PYTHON))'

# The pinned packages may have no wheels for it.
test-newest-python: $(NEWEST_PYTHON_HOME)/bin/python
	$(MAKE) test-quick TORCH=$(NEWEST_TORCH) UNPINNED=1 BASE_PYTHON=$< \
		VENV=.venv-python$(NEWEST_PYTHON)
