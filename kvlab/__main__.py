"""`python -m kvlab`."""

from kvlab.cli.app import main

main()
