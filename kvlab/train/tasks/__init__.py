"""What the training loop can train: a file or a folder for each."""
