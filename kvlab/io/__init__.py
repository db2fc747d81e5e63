"""Reading users' text and tables, and writing kvlab's own files."""
