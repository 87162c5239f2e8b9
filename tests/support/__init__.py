"""What the tests share: the C client and its Python face, test machines, and compilers."""
