"""The subcommands of tools/cloud.py."""
