"""The case engine, which turns records into forecasts and into updates for the site engine."""
