"""What crosses between the notebook and the ranks. Plain data: no torch, no IPython."""
