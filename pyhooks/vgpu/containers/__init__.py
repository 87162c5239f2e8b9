"""Puts a container in a slice: through CDI, through an engine's arguments, or through the kubelet."""
