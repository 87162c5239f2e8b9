"""Trying a machine out: a real HIP client, the probe and the doctor."""
