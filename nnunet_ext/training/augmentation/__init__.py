"""nnU-Net's augmentation, batched on the training device. Data workers only read and crop."""
