"""Charts: the records of one case, queryable as of any documentation time."""
