"""What crosses between processes, and the sockets that carry it. No torch, no IPython."""
