"""`nbdist export` writes a notebook as a script for torchrun, srun, mpiexec or plain Python."""
