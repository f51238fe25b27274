"""FastAPI dependencies that give a handler the board, the principal, and the site that it is authorized for."""

from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from orcast.board.access.authentication import Principal
from orcast.board.access.middleware import RequestRejectedError, is_write_request
from orcast.board.board import Board, SiteChannel


async def _get_board(request: Request) -> Board:
    board: Board = request.app.state.board
    return board


BoardDependency = Annotated[Board, Depends(_get_board)]


async def _get_principal(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


PrincipalDependency = Annotated[Principal, Depends(_get_principal)]


async def _get_site_channel(
    request: Request,
    board: BoardDependency,
    principal: PrincipalDependency,
    site: Annotated[
        str | None, Query(description="By default, the first that you may read. A write must name one of several")
    ] = None,
) -> SiteChannel:
    """Resolve `site` and check the principal's permission for it. Every site route uses this, so none can skip it."""
    readable_sites = [name for name in board.channels if principal.can_read(name)]
    if site is None:
        # A browser's session can change to another person, whose first site may have a room of the same name.
        candidates = board.channels if principal.kind == "person" else list(filter(principal.can_write, board.channels))
        if is_write_request(request) and len(candidates) > 1:
            raise HTTPException(422, f"site: required for a write; expected one of {', '.join(readable_sites)}")
        site = readable_sites[0]
    if site not in board.channels:
        raise HTTPException(404, f"no such site; the sites are {', '.join(readable_sites)}")
    if site not in readable_sites:
        raise RequestRejectedError(403, f"{principal.name} may not read {site}")
    if is_write_request(request) and not principal.can_write(site):
        raise RequestRejectedError(403, f"{principal.name} may only read {site}")
    return board.channels[site]


SiteDependency = Annotated[SiteChannel, Depends(_get_site_channel)]


async def _reject_wall_display(principal: PrincipalDependency) -> None:
    if principal.is_wall_display:
        raise RequestRejectedError(403, f"{principal.name} is a wall token, which cannot read procedure names")


# Add this to the `dependencies` of any route whose response contains procedure names.
DENY_WALL_DISPLAYS = Depends(_reject_wall_display)
