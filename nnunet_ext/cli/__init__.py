"""Argument parsing and messages. Each command imports its work late, so that --help is instant."""
