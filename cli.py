"""Runs the ptq command from a checkout: python cli.py --help."""

from ptq.commands import main

if __name__ == "__main__":
    main()
