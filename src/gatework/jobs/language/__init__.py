"""Predicting the next character or word of a text."""
