"""Functions on tensors, which know nothing of workers or strategies."""
