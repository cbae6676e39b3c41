"""The control plane: rendezvous, heartbeats and fault detection. It imports no TensorFlow."""
