"""Fused and divided optimizer updates. It knows no Keras objects, only rules and tensors."""
