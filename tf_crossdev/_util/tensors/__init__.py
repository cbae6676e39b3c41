"""Plain functions on tensors. They know nothing of workers or strategies."""
