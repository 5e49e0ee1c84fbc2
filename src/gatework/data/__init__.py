"""Users' files to arrays. Nothing here imports torch."""
