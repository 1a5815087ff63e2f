channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - jupyterlab>=4
  # PyPI's torch brings gigabytes of CUDA libraries.
  - pytorch-cpu=2.13
  # For the extension.
  - cxx-compiler
  - cmake
  - ninja
  # For lesson 8.
  - mpich
  - mpi4py
