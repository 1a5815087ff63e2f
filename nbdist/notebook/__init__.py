"""What runs in the notebook's kernel: the magics, and what they show."""
