"""Loads records from files, directories, archives, exports and DataFrames, for the API and the services."""
