"""Conversion of HL7 v2 messages to records.

A message enters through `importer` (files) or through `listener` and `intake` (MLLP), and passes these stages:

1. `message` splits it into segments and fields.
2. `bookings` (SIU) or `entries` (ORU, RAS) parses its contents.
3. `case_matching` finds the case of each entry.
4. `versioning` decides whether an entry supersedes the stored version, and builds its records.

`translator` runs the stages, and `state` persists what they need between messages.
"""
