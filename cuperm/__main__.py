"""`python -m cuperm` and the installed command."""

import runpy
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    # A wheel has cli.py inside the package; a checkout has it beside the package.
    folder = package if (package / "cli.py").is_file() else package.parent
    runpy.run_path(str(folder / "cli.py"))["main"](prog_name="cuperm")


if __name__ == "__main__":
    main()
