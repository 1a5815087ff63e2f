"""The reconfigurable process group, its ledger and its transports. Runs on a rank."""
