"""What runs once on each host: the agent, the fork server and, beside the notebook, the controller."""
