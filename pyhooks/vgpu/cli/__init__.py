"""The command lines. Only this package prints and exits."""
