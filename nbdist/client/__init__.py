"""A kernel's, a script's or the command's end of a cluster. It needs no IPython and no torch."""
