"""Objects to bytes and blocks of memory, and back. Torch is imported only on meeting a tensor."""
