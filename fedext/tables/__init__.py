"""A table gives the same result in all the usual ways of saving it.

This holds for data, for a device's own file, and for the files of [fleets, links and traces](docs/reference/fleets.md).

- **The separator** may be a comma, a semicolon, a tab, a bar or spaces. Quote a value that contains it.
- **The encoding** may be UTF-8, with or without a byte order mark, or UTF-16 with one. Any other file is read as
  Windows-1252, with a warning, so in other code pages its texts stay distinct but are misspelt.
- **Lines** may end in LF, CRLF or CR. Empty rows are skipped, and spaces around a value are dropped.
- **The header** may have any case, spacing and punctuation. It may stand under a title, within the first 50 lines.
- **Joined files** may repeat the header, with the columns in any order, and the rows below it are aligned by name. A
  header with other columns is refused.
"""

from fedext.tables.table import Table

__all__ = ["Table"]
