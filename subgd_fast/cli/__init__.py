"""The `subgd` command: arguments and printing. Only a command that runs imports torch.

A command is a module of its name. `run(args)` returns the report that --json prints, and
`render(report)` words it for the terminal.
"""
