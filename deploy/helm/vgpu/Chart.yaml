apiVersion: v2
name: vgpu
description: Share AMD GPUs between pods, with memory limits and CU masks
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
