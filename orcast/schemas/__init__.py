"""Record and message schemas, and their Avro and JSON encodings.

The docstrings and field descriptions of the message classes are published in the `.avsc` files and in the OpenAPI and
AsyncAPI documents, so editing one changes a released interface.
"""
