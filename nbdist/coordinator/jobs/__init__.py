"""A job, and the steps that run a task, supervise it and recover from it."""
