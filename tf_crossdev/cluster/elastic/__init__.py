"""Decides who belongs to a job whose workers may come and go."""
