"""BraTS on disk: sequences, label schemes, cases and import. Nothing here loads torch."""
