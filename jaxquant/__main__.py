"""`python -m jaxquant`, which is the `jaxquant` command."""

from jaxquant._cli.main import main

if __name__ == "__main__":
    main()
