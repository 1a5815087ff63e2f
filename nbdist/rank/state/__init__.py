"""Reading a value's state: the walk, digests, shards and random generators."""
