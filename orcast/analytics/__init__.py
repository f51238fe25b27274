"""Retrospective analysis of how the rooms ran: the review of a period, and the review of one day."""
