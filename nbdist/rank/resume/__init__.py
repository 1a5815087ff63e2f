"""Lets a cell go on from the instruction at which it stood, in this process or in another."""

# Each of these registers its recipes.
from nbdist.rank.resume import iterators, loaders, places, resources, tensors, training  # noqa: F401
