"""Scores and pictures of masks. Nothing here loads torch."""
