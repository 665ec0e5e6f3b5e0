"""The `jaxquant` command."""
