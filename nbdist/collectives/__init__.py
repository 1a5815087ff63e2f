"""The library: what runs alike in a cell, under torchrun, srun or mpiexec, and alone."""
