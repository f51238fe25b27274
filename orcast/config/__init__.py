"""Configuration: site settings, the settings file, environment variables, secrets and import options."""
