"""`python -m ep.compat` prints the folder that holds the drop-in `deep_ep`."""

import argparse
from pathlib import Path

# It holds nothing else, so that no other package is shadowed.
FOLDER = Path(__file__).resolve().with_name("opt_in")

if __name__ == "__main__":
    argparse.ArgumentParser(
        prog="python -m ep.compat",
        description="Prints a folder. With it on PYTHONPATH, `import deep_ep` gives ep's drop-in.",
    ).parse_args()
    print(FOLDER)
