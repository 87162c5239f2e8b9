"""Starting a command in a slice and looking after it."""
