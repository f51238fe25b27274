"""Output for people: alert text, tables, Excel workbooks and HTML helpers."""
