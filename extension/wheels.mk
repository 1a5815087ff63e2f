# A release's files, for x86-64 Linux. The compilers and each Python come from conda-forge.
MICROMAMBA ?= micromamba
WHEEL_BUILD := $(CURDIR)/build/wheels
TOOLCHAIN := $(WHEEL_BUILD)/toolchain
WHEEL_CXX := $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++
# The stable ABI has all that the bindings need from 3.12 on, so that wheel serves later Pythons too.
WHEEL_PYTHONS := 3.11 3.12
WHEEL_TOOLS := $(WHEEL_BUILD)/python3.12/bin
# The C++ library is linked in, since old systems lack this compiler's. gcc's built-in specs are
# conda-forge's without a search path into the toolchain.
WHEEL_ENV = PATH="$(TOOLCHAIN)/bin:$$PATH" CXX=$(WHEEL_CXX) CUDAHOSTCXX=$(WHEEL_CXX) \
	CUDACXX=$(TOOLCHAIN)/bin/nvcc LDFLAGS="-static-libstdc++ -specs=builtin.specs" \
	CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
	CCACHE_DIR=$(WHEEL_BUILD)/ccache
# Whoever builds may have these set for their own machine.
WHEEL_UNSET = $(addprefix -u ,CUDAARCHS CXXFLAGS CUDAFLAGS CMAKE_ARGS)

.PHONY: wheels

$(TOOLCHAIN)/.created: extension/toolchain.yml
	$(MICROMAMBA) create --quiet --yes --prefix $(@D) --file $<
	touch $@

$(WHEEL_BUILD)/python%/.created: constraints.txt
	$(MICROMAMBA) create --quiet --yes --prefix $(@D) --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet -c $< build nanobind scikit-build-core \
		$(if $(filter 3.12,$*),abi3audit==0.0.26 auditwheel==6.8.2 patchelf==0.19.3.0)
	touch $@

wheels: $(TOOLCHAIN)/.created $(WHEEL_PYTHONS:%=$(WHEEL_BUILD)/python%/.created) ## Build manylinux wheels with the CUDA kernels, and the sdist, into dist/
	rm -rf $(WHEEL_BUILD)/untagged dist/nbdist-*
	for version in $(WHEEL_PYTHONS); do \
		env $(WHEEL_UNSET) $(WHEEL_ENV) $(WHEEL_BUILD)/python$$version/bin/python -m build \
			--wheel --no-isolation --outdir $(WHEEL_BUILD)/untagged -C wheel.py-api=cp312 \
			-C cmake.define.NBDIST_REQUIRED=ON -C cmake.define.NBDIST_CUDA=REQUIRED || exit; \
	done
	PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		--wheel-dir dist $(WHEEL_BUILD)/untagged/*.whl
	$(WHEEL_TOOLS)/abi3audit --strict --summary dist/nbdist-*-abi3-*.whl
	$(WHEEL_TOOLS)/python -m build --sdist --no-isolation --outdir dist
