"""vgpu plan: where the pods of some manifests would go."""
