"""`python -m baton_cli` is the `baton` command."""

from baton_cli.main import main

main()
