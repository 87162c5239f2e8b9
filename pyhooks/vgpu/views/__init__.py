"""Snapshots and plans as text for people and programs: one module for each view."""
