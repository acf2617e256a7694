"""Starts the `cattn` program, which lies in the package beside the library that it uses."""

import os
import sys


def main() -> None:
    os.execv(os.path.join(os.path.dirname(__file__), "cattn"), ["cattn", *sys.argv[1:]])


if __name__ == "__main__":
    main()
