"""The command line. Each command parses its flags, calls one library function and prints."""
