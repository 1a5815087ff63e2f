"""`nbdist run`, which takes the place of torchrun."""
