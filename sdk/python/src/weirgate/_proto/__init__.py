# Written by generate.py. Do not edit.
# mypy: ignore-errors
