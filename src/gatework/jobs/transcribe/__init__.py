"""From recordings or line images to text."""
