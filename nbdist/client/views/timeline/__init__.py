"""The timeline shows a cell's calls, with a lane for each rank."""
