"""Trains, predicts and scores several models on equal terms, and reports on them."""
