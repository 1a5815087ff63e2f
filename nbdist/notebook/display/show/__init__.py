"""What the ranks hold: the pictures of `%dist show` and `%dist memory`."""
