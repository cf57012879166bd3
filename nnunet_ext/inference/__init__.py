"""From a preprocessed volume to logits."""
