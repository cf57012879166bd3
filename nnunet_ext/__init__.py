"""Brain-tumour MRI segmentation methods for the stock nnU-Net v2 commands."""

# Every Python start in the environment imports this file for the discovery hook: keep it empty.
