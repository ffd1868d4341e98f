"""Writes files as a C array of struct bh_embedded. Usage: embed.py NAME OUT.c FILE..."""

import sys
from pathlib import Path


def main() -> None:
    name, output, *inputs = sys.argv[1:]
    lines = ['#include "base/embedded.h"', f"const struct bh_embedded {name}[] = {{"]
    for path in map(Path, inputs):
        data = path.read_bytes()
        values = ",".join(map(str, data))
        lines.append(f'{{"{path.name}", (const unsigned char[]){{{values}}}, {len(data)}}},')
    Path(output).write_text("\n".join([*lines, "{0}};", ""]))


if __name__ == "__main__":
    main()
