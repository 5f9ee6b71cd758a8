"""The operators on dense tensors, one module or folder for each family."""
