"""What moves a group's tensors: NCCL, gloo, or the extension."""
