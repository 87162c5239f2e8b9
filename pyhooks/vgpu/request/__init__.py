"""What a user asks for, parsed and checked."""
