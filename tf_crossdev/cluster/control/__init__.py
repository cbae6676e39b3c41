"""Who is in a group of workers, and who is at fault. Nothing here imports TensorFlow."""
