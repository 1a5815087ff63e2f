# The including Makefile defines PYTHON, VENV and setup.
LIBRARIES_VENV = $(VENV)-libraries

# It sees the development environment's packages, so there is no second torch and no second build.
$(LIBRARIES_VENV)/.installed: tests/frameworks/libraries.txt constraints.txt | setup
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PYTHON) -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/python*/site-packages)/development.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -c $(VENV)/constraints.txt -r $<
	touch $@
