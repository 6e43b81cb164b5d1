"""``python -m fxsplit``."""

from fxsplit.cli import main

if __name__ == "__main__":
    main()
