"""Giving each token of a sentence a tag."""
