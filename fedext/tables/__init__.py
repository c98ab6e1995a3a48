"""The one reader of text tables, as people and spreadsheets save them. docs/tables.md lists the forms and limits."""

from fedext.tables.table import Table

__all__ = ["Table"]
