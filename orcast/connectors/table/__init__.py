"""Conversion of CSV, Excel and Parquet exports to records.

`importer` runs these stages:

1. `reader`, `workbook` and `raw_table` load each file as columns of normalized text.
2. `headings` proposes a role for each column, and `layout` and `column_checks` check it against the cells and the
   import's purpose, giving a `mapped_table`.
3. `totals` and `typed_lists` remove the rows that are not cases, and give each row the values written once above it.
4. `numbers`, `timestamps` and `timeline` parse the columns.
5. `cases` (with `statuses`, `identity` and `schedule`) or `entries` builds the record fields, with `bookings`.
6. `report` accounts for every row.
"""
