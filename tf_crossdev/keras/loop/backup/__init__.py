"""`BackupAndRestore` for a job that may be killed at any instant, and must resume exactly."""
