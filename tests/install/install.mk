# The including Makefile defines PYTEST and setup.
.PHONY: test-install test-binder

test-install: setup ## Install from a wheel, an sdist and a git URL, and run the quick start
	$(PYTEST) -m 'install and not huge'

test-binder: setup ## Build binder/'s environment with micromamba, and run the quick start in it
	$(PYTEST) tests/install/test_binder.py
