"""The helper processes that only benchmarks start. Those that need torch keep it out of the CLI."""
