"""What a user sees: progress, notebook displays, plots and HTML reports."""
