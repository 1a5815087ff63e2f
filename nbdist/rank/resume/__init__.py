"""Lets a cell go on from the instruction at which it stood, in this process or in another."""
