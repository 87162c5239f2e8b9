"""Simulated machines for the real ROCm runtime."""
