# The including Makefile defines PYTEST, setup, setup-simulated and wheels.
.PHONY: test-install test-wheels test-binder

test-install: setup ## Install by `make demo`, from an sdist and from a git URL, and run the quick start
	$(PYTEST) -m 'install and not huge'

test-wheels: setup setup-simulated wheels ## Check a release's files, on CPU and CUDA builds of torch
	$(PYTEST) tests/install/test_wheels.py

test-binder: setup ## Build binder/'s environment with micromamba, and run the quick start in it
	$(PYTEST) tests/install/test_binder.py
