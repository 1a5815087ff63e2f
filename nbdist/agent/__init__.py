"""What runs once on each host: the agent, the fork server and, on one, the controller."""
