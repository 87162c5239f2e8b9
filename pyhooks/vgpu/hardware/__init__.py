"""What GPUs exist: the catalogue of models and the live KFD topology."""
