"""The only code that patches nnU-Net."""
