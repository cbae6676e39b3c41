"""Divides the input among the workers: which rows each replica gets, and who reads them."""
