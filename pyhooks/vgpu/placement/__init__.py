"""Where a request fits. Pure functions: only admin_file.py reads a file."""
