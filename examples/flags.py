"""The command-line parser of the Python examples."""

import argparse
import sys


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the arguments, and refuse a repeated flag, of which argparse keeps the last value."""
    parser.allow_abbrev = False
    flags = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--")]
    for flag in flags:
        if flags.count(flag) > 1:
            parser.error(f"{flag} is given twice; give it once, with the value that you mean")
    return parser.parse_args()
