"""A recipe that dlm has written, read without tomllib, which Python 3.10 lacks."""

import configparser
import json
from typing import Any


def parse_recipe(text: str) -> dict[str, dict[str, Any]]:
    """dlm puts each key on a line of its own, with a value that is also JSON."""
    tables = configparser.ConfigParser(interpolation=None)
    tables.read_string("[top]\n" + text)
    return {
        name: {key: json.loads(value) for key, value in tables[name].items()} for name in tables.sections()
    }
