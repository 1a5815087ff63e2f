"""What a cell shows: output, the dashboard and the timeline."""
