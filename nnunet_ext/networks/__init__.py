"""The networks, in plain torch. Nothing here knows nnU-Net."""
