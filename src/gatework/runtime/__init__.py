"""Trained models without PyTorch: their description, their file, and running them."""
