"""Copy a Parquet file to a new Lance dataset with pylance's default settings."""

import sys

import lance
import pyarrow.dataset


def main(parquet: str, target: str) -> None:
    lance.write_dataset(pyarrow.dataset.dataset(parquet), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
