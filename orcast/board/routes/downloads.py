"""The response that a browser saves as a file."""

from fastapi import Response


def build_download_response(
    file_name: str, content: bytes | str, media_type: str = "application/octet-stream"
) -> Response:
    """Return `content` as an attachment. `file_name` is not escaped, so it must not contain a user's text."""
    headers = {"content-disposition": f'attachment; filename="{file_name}"'}
    return Response(content, media_type=media_type, headers=headers)
