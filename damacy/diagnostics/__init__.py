"""What tells how a run goes: stats and their report, logs, NVTX ranges and replay records."""
