"""`python -m framelane`."""

from __future__ import annotations

from framelane.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
