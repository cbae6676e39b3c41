"""`fit`, `evaluate` and `predict`: what runs their steps, and what happens between them."""
