# What `make wheels` compiles with. The machine's own compiler and libraries play no part.
channels:
  - conda-forge
dependencies:
  # The oldest glibc that torch's own wheels run on.
  - sysroot_linux-64=2.28
  - gxx_impl_linux-64=13.4
  # The first CUDA that knows Blackwell. CUDA 13's runtime would refuse any driver before 580.
  - cuda-nvcc-impl=12.8
  - cuda-cuobjdump
  # So that the second wheel compiles only its bindings.
  - ccache
  - cmake
  - ninja
