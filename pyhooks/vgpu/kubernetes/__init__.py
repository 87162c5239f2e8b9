"""Slices for pods: the device plugin, the DRA driver, what they share, and `vgpu plan`."""
