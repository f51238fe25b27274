"""Sign-in with OpenID Connect, using the authorization code flow with PKCE.

The session is a signed cookie, so the board can be restarted or replicated. It stores only the ids of revoked sessions.
"""

import hmac
import secrets
import time
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from markupsafe import Markup
from starlette.middleware.sessions import SessionMiddleware

from orcast.board.access import audit
from orcast.board.access.authentication import Authenticator, Principal
from orcast.board.access.settings import OidcProviderSettings
from orcast.common.certificates import describe_certificate_error
from orcast.common.limits import MAX_NAME_LENGTH
from orcast.common.time import DAY, HOUR

_NOTICE_TEMPLATE = Markup(Path(__file__).with_name("notice.html").read_text(encoding="utf-8"))
_PROVIDER_TIMEOUT_SECONDS = 10
_MAX_RETURN_PATH_LENGTH = 300
# The return paths of concurrent sign-ins, one per browser tab, must fit in a cookie of 4,096 bytes.
_MAX_RETURN_PATH_COUNT = 3
# This cookie outlives the browser, as the provider's session may.
_SIGNED_OUT_COOKIE = "orcast_signed_out"
_SIGNED_OUT_COOKIE_SECONDS = int(30 * DAY)
_MAX_REASON_LENGTH = 200
_FALLBACK_NAME_CLAIMS = ("preferred_username", "email", "upn", "unique_name", "sub")
# A non-JSON response raises ValueError, and Authlib raises RuntimeError for a missing endpoint.
_PROVIDER_ERRORS = (httpx2.HTTPError, ValueError, RuntimeError)


class OidcRoutes:
    """The routes for signing in through an OpenID Connect provider, and for signing out."""

    def __init__(self, authenticator: Authenticator, provider: OidcProviderSettings) -> None:
        self._authenticator = authenticator
        self._provider = provider
        scopes = dict.fromkeys(("openid", *provider.scopes))
        self._client = OAuth().register(
            "provider",
            server_metadata_url=f"{provider.issuer}.well-known/openid-configuration",
            client_id=provider.client_id,
            client_secret=authenticator.client_secret,
            client_kwargs={
                "scope": " ".join(scopes),
                "code_challenge_method": "S256",
                "timeout": _PROVIDER_TIMEOUT_SECONDS,
            },
        )

    def register_routes(self, app: FastAPI) -> None:
        """Add the routes and session middleware to `app`.

        Call this after adding `AccessMiddleware`, so that the session is decoded before that middleware runs.
        """
        router = APIRouter(include_in_schema=False)
        router.get("/sign-in")(self.start_sign_in)
        router.get("/signed-in")(self.complete_sign_in)
        router.post("/sign-out")(self.sign_out)
        router.get("/signed-out")(self.show_signed_out_page)
        app.include_router(router)
        board_url = urlsplit(self._provider.board_address)
        app.add_middleware(
            SessionMiddleware,
            # Derived from the client secret, so that all replicas of the board share the key.
            secret_key=hmac.digest(self._authenticator.client_secret.encode(), b"orcast session", "sha256").hex(),
            session_cookie="orcast_session",
            max_age=None,  # The browser deletes the cookie when it closes.
            path=board_url.path,
            https_only=board_url.scheme == "https",
        )

    async def start_sign_in(self, request: Request, return_path: Annotated[str, Query(alias="next")] = "/") -> Response:
        state = secrets.token_urlsafe(24)
        return_paths = request.session.get("return_paths", {})
        if len(return_path) <= _MAX_RETURN_PATH_LENGTH:
            return_paths = return_paths | {state: return_path}
        request.session["return_paths"] = dict(list(return_paths.items())[-_MAX_RETURN_PATH_COUNT:])
        # On a shared computer, the next user must not inherit the previous user's session with the provider.
        options = {"prompt": "login"} if _SIGNED_OUT_COOKIE in request.cookies else {}
        try:
            redirect: Response = await self._client.authorize_redirect(
                request, f"{self._provider.board_address}signed-in", state=state, **options
            )
        except _PROVIDER_ERRORS as error:
            return self._report_provider_error(request, error)
        return redirect

    async def complete_sign_in(self, request: Request) -> Response:
        return_paths = request.session.get("return_paths", {})
        return_path = return_paths.get(request.query_params.get("state"), "/")
        # Appending `return_path` to the board's own URL prevents a redirect to another host.
        redirect = RedirectResponse(self._provider.board_address + return_path.lstrip("/"), 303)
        if self._authenticator.authenticate_session(request.session):
            return redirect  # Another tab has already signed in, or the user pressed Back.
        try:
            claims = await self._fetch_claims(request)
        except AuthlibBaseError as error:
            audit.log_rejection(request, None, 401, f"sign-in failed: {error}"[:_MAX_REASON_LENGTH])
            return self._render_notice(401, "Sign-in did not work", "It was cancelled, refused, or took too long.")
        except _PROVIDER_ERRORS as error:
            return self._report_provider_error(request, error)

        user = self._build_session_user(claims)
        request.session.clear()
        if not user["groups"]:
            return self._reject_user(request, Principal(user["name"], "person", subject=user["subject"]), claims)
        request.session.update(person=user, return_paths=return_paths)
        audit.log_event(
            "signed in", request, self._authenticator.authenticate_session(request.session), groups=user["groups"]
        )
        redirect.delete_cookie(_SIGNED_OUT_COOKIE, urlsplit(self._provider.board_address).path)
        return redirect

    async def sign_out(self, request: Request) -> Response:
        user = self._authenticator.authenticate_session(request.session)
        if user and user.session_id:
            self._authenticator.revocations.revoke_session(user.session_id)
            audit.log_event("signed out", request, user)
        request.session.clear()
        return self._require_login(JSONResponse({}))

    def _require_login(self, response: Response) -> Response:
        """Return `response` with the cookie that makes the next sign-in ask the provider for a password."""
        path = urlsplit(self._provider.board_address).path
        response.set_cookie(_SIGNED_OUT_COOKIE, "1", _SIGNED_OUT_COOKIE_SECONDS, path=path, httponly=True)
        return response

    async def show_signed_out_page(self) -> Response:
        return self._render_notice(200, "You have signed out", "The next person here will be asked who they are.")

    async def _fetch_claims(self, request: Request) -> dict[str, Any]:
        """Return the user's claims. Authlib validates the state, signature, issuer, audience, nonce and expiry."""
        provider = self._provider
        audience = {"aud": {"essential": True, "value": provider.client_id}}
        token = await self._client.authorize_access_token(request, claims_options=audience)
        if "userinfo" not in token:
            raise ValueError("the provider sent no ID token")
        claims = dict(token["userinfo"])
        # Some providers omit the name and groups from the ID token.
        has_groups = _get_claim(claims, provider.groups_claim) is not None
        has_name = _get_claim(claims, provider.name_claim) is not None
        if (has_name and has_groups) or "userinfo_endpoint" not in self._client.server_metadata:
            return claims
        try:
            user_info = await self._client.userinfo(token=token)
        except httpx2.HTTPStatusError as error:
            # AD FS responds with 401 to an access token that was issued for a named resource.
            if has_groups or error.response.status_code == HTTPStatus.UNAUTHORIZED:
                return claims
            raise
        if user_info.get("sub") != claims["sub"]:
            raise ValueError("the userinfo response has a different sub from the ID token")
        return {**user_info, **claims}

    def _build_session_user(self, claims: Mapping[str, Any]) -> dict[str, Any]:
        """Build the cookie's user. It keeps only the configured groups, because a user can be in hundreds."""
        provider = self._provider
        names = (_get_claim(claims, claim) for claim in (provider.name_claim, *_FALLBACK_NAME_CLAIMS))
        groups = _get_claim(claims, provider.groups_claim) or []
        return {
            "name": str(next(filter(None, names)))[:MAX_NAME_LENGTH],
            "subject": claims["sub"],
            "groups": self._authenticator.filter_configured_groups(groups if isinstance(groups, list) else [groups]),
            "until": time.time() + provider.session_hours * HOUR,
        }

    def _reject_user(self, request: Request, user: Principal, claims: Mapping[str, Any]) -> Response:
        claim = self._provider.groups_claim
        reason = f"the claim {claim!r} names no group of [board.groups]"
        explanation = f"{user.name} is in no group that may use it. Ask whoever runs the board to add you."
        # Above 200 groups, Entra ID replaces the claim with a reference to its Graph API.
        if claim in claims.get("_claim_names", {}):
            reason = f"the provider omitted the claim {claim!r} for its size; send only assigned groups, or use roles"
            explanation = (
                f"{user.name} is in too many groups for the sign-in service to list them. "
                "Ask whoever runs the board to have it send only the board's groups."
            )
        audit.log_rejection(request, user, 403, reason)
        return self._require_login(self._render_notice(403, "You may not use this board", explanation))

    def _report_provider_error(self, request: Request, error: Exception) -> Response:
        audit.log_rejection(
            request,
            None,
            502,
            f"the provider failed: {describe_certificate_error(error) or repr(error)}"[:_MAX_REASON_LENGTH],
        )
        return self._render_notice(
            502, "Sign-in is not available", "The board cannot reach the hospital's sign-in service."
        )

    def _render_notice(self, status: int, heading: str, text: str) -> Response:
        token_link = Markup('<a href="token">Use a token</a>') if self._authenticator.has_tokens else ""
        return HTMLResponse(_NOTICE_TEMPLATE.format(heading=heading, text=text, token_link=token_link), status)


def _get_claim(claims: Mapping[str, Any], name: str) -> Any:
    """Return the claim `name`, or else the nested claim at that dotted path, or None."""
    if name in claims:
        return claims[name]
    parent_name, _, child_name = name.partition(".")
    parent = claims.get(parent_name)
    return _get_claim(parent, child_name) if isinstance(parent, Mapping) else None
