"""`fit`, `evaluate` and `predict`: their input, steps, callbacks and backups."""
