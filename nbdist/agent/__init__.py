"""What runs once on each host: the agent and its fork server."""
