"""The `snn-rhythm` command."""

import io
import sys

from snn_rhythm_recipes.errors import RecipeError, naming_missing_extra


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a file in a code page that lacks most labels.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with naming_missing_extra():
            from snn_rhythm_recipes.commands.cli import app

            app(prog_name="snn-rhythm")
    except RecipeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # Such as a full disk. Files are replaced whole, so the same command carries on.
        sys.exit(f"error: {error}. What was saved before is intact.")


if __name__ == "__main__":
    main()
