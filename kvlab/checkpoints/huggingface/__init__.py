"""The Hugging Face format. A family is a config and a table of names, never a model class."""
