"""One module per subcommand, each with a function `run_command` that imports its work lazily."""
