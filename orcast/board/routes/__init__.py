"""The handlers of the HTTP API.

The OpenAPI document is a released interface. Each route pins its `operation_id` and `summary`, and a handler's
docstring is published as its description. `tests/board/test_api_docs.py` fails if a released path,
operation id, parameter or field is removed or changed.
"""
