"""Delivery of alerts to people through Apprise, with routing, escalation and deduplication."""
