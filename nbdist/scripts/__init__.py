"""Runs a script on a cluster, in place of torchrun."""
