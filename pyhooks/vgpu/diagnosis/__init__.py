"""`vgpu doctor`, `vgpu probe`, and the HIP client that they use."""
