"""The `nnunet_ext` section of a configuration in the plans. Nothing here loads torch."""
