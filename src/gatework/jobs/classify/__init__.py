"""Giving a whole series or text one label."""
