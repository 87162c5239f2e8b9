"""`vgpu setup`: preparing a machine that several users share. The files that it installs lie here too."""
