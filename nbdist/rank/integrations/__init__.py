"""What a rank knows of other libraries: DDP, FSDP2, optimisers, DeepSpeed and accelerate."""
