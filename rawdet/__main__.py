"""Entry point for `python -m rawdet`."""

from rawdet.cli import main

if __name__ == "__main__":
    main()
