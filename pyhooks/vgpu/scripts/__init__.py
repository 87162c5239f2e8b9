"""vgpu.enter: putting a running Python script in a slice, by starting it again there."""
