"""The `subgd` command: arguments and printing. Only a command that runs imports torch."""
